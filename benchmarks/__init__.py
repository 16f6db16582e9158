"""Benchmarks of prmdb against peer tools. Run `python -m benchmarks --help` from the repository root."""
