"""Many runs in one command: a grid, a search, or population-based training."""
