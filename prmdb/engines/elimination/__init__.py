"""Variable elimination on the ground network."""
