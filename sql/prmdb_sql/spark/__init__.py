"""Executing statements on Spark with DuckDB's semantics."""
