"""GGUF files, read as if transformers had saved them."""
