"""Explanations of a posterior: the effect of each observation, and the value of further information."""
