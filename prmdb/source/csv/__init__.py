"""The CSV reader: dialect detection, and column types inferred from every cell."""
