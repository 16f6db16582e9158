"""Import of O3PRM, aGrUM's language for probabilistic relational models."""
