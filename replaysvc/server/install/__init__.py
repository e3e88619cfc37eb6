"""Finds what the engine runs on, and installs it where dm-reverb is absent."""
