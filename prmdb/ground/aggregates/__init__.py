"""Grounding of aggregates, decomposed into trees of small factors."""
