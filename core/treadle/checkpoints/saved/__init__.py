"""The folder that `treadle quantize` saves."""
