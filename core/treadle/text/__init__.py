"""Between text and token ids: what the server and the Python API share."""
