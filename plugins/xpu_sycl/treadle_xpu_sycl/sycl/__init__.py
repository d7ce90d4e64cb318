"""Drives the SYCL library that `make xpu` builds from csrc/."""
