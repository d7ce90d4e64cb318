"""The kernels of intel-extension-for-pytorch, behind the same hooks."""
