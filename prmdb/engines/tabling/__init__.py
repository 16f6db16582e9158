"""Tabled lazy evaluation of queries about generic instances whose interfaces have no fixed size."""
