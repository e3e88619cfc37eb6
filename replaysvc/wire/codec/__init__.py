"""Items to bytes and back. Nothing here opens a socket."""
