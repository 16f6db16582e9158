"""Reading SQLite files."""
