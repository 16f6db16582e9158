"""Compiles generic instances and reference, number and type uncertainty to ordinary factor templates."""
