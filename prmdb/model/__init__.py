"""Parses a YAML model file into class, reference and attribute specs. It does not access the data."""
