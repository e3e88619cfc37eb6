"""Connections and calls. Nothing here reads a tensor."""
