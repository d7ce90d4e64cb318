"""The one route of llama-server's own that editors use."""
