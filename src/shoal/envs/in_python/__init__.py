"""Python environments: what completes and checks one, an adapter for each suite, and the pools that step many."""
