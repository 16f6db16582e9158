"""Exact marginals with long sums, by tilted convolution between two runs of bucket elimination."""
