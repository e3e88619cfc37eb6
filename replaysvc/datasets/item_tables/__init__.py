"""Items that a server draws, from its answers to batches."""
