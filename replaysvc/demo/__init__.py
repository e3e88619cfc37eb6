"""`replaysvc demo`: actor processes, an embedded server and a NumPy learner play Catch."""
