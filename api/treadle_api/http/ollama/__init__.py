"""Ollama's protocol: chat, generate, and what it tells of its models."""
