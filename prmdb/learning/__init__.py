"""Fitting a model's parameters and `parents` tables to its data."""
