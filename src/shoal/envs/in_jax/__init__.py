"""JAX environments: what completes and checks one, and an adapter for each suite."""
