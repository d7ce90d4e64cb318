"""From a model name to loaded weights."""
