"""Reading from PostgreSQL, and publishing into it."""
