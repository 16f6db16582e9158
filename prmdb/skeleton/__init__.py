"""The relational skeleton: a model's classes bound to rows, with resolved references and integrity checks.

Nothing in this package depends on probabilities.
"""
