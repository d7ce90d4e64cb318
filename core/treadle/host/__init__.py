"""Finds the installed backends, chooses one, and collects its kernels."""
