"""The server: a supervisor process, and under it an engine process that runs Reverb."""

from replaysvc.server.embedded import Server, serve

__all__ = ["Server", "serve"]
