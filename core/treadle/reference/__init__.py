"""The `reference` backend: plain PyTorch, for checking the others and for filling their gaps."""
