"""Penalized additive regression: the numerics on arrays, and the fit of an attribute's `regression`."""
