"""Parameter estimation for models with real variables, by the marginal likelihood or its Laplace approximation."""
