"""What the engine remembers of each sequence, and of the prefixes that sequences share."""
