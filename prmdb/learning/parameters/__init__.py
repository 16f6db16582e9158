"""Parameter learning by expectation-maximization (EM)."""
