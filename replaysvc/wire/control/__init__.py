"""What clients ask of a server's supervisor."""
