"""What adders tell the server about themselves: counts, origins, and copies for `peek`."""
