"""The process that runs Reverb, and the only code that loads it."""
