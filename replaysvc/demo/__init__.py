"""`replaysvc demo`: actor processes, an embedded server and a TensorFlow learner play Catch."""
