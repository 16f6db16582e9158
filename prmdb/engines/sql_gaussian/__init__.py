"""Gaussian posteriors over reals whose observations stay in the database."""
