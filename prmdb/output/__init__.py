"""Results, and the files and database schemas that they are written to."""
