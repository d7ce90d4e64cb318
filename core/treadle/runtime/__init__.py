"""Finds the installed backends, chooses one, and runs programs with its kernels."""
