"""The `init` command: generate a starter model from tables, or bind a built-in model template to them."""
