"""Compilation of a model and a query into factor templates."""
