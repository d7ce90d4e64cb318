"""The `cpu_native` backend: C++ kernels for CPUs. Its modules are private."""
