"""Log densities over real-valued variables, as symbolic expressions that can be differentiated and evaluated."""
