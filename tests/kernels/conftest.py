"""Triton kernels with no GPU: run by Triton's interpreter, and compiled for an H100. `make test-kernels` runs these."""
