"""The `report` command: a model and its results as one HTML page, or the class graph as SVG."""
