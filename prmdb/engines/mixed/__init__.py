"""Numerics on a log density over both discrete and real latents: elimination, enumeration and sampling."""
