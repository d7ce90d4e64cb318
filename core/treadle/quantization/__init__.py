"""Saves a model in a low-bit format, and measures what the format costs."""
