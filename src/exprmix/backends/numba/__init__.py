"""The CPU back end: tiled counts and numba kernels."""
