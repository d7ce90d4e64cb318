"""Treadle against its peers and the machine's limits. Run these from the repository's root."""
