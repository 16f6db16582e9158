"""Grounding of models with real-valued variables, to blocks of arrays and from those to log densities and draws."""
