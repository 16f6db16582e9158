"""`explain` on models with real-valued variables."""
