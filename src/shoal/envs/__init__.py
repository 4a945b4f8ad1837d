"""Environment ids, and one lazily imported adapter per suite."""
