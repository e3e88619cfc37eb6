"""What the server keeps: the logs of step tables, the journal, and checkpoints."""
