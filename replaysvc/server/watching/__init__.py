"""What the server knows of a run, and the page and the metrics that show it."""
