"""Collapsed, blocked Gibbs sampling, for networks that are too wide for exact variable elimination."""
