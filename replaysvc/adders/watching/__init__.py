"""What adders count and stamp for those who watch a run: episodes, and origins."""
