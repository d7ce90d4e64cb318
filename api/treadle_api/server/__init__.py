"""The server process, from binding its port to its shutdown."""
