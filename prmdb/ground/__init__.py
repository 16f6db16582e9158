"""Grounding: expansion of factor templates into flat arrays, with one entry per ground variable."""
