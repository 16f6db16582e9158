"""Lifted variable elimination in SQL, for models whose references form a hierarchy."""
