"""The SQL layer: builds statements as sqlglot expressions and owns all database connections."""
