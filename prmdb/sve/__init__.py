"""Structured variable elimination (SVE): reduces each generic instance to one factor over its interface."""
