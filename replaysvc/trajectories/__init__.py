"""Windows, returns and frame stacks as pure NumPy, for writers and readers alike."""
