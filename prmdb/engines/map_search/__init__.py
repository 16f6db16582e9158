"""Maximum a posteriori (MAP) assignments: max-product elimination and local search."""
