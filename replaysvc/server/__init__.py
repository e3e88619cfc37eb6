"""The server: a supervisor process, and under it an engine process that runs Reverb."""
