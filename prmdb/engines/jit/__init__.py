"""The support code of the Numba kernels."""
