"""Numerics on a `LogDensity`: sparse Cholesky factors, Newton's method, and Hamiltonian Monte Carlo."""
