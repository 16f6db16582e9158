"""The engines for models with real-valued variables. They join the ground network to the Gaussian numerics."""
