"""`train`: the life of a run, from its plan to its result."""
