"""The `xpu` backend: Intel GPUs, through SYCL kernels or intel-extension-for-pytorch."""
