"""Structure learning: the choice of each attribute's parents."""
