"""Loopy belief propagation: exact if the factor graph is a forest, and otherwise approximate with no error bound."""
