"""The types of arrays, nests and samples, and how two of them differ."""
