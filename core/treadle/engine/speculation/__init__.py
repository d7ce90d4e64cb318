"""Guesses at a sequence's next tokens, which one pass over the weights then checks."""
