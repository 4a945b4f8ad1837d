"""What shoal writes to disk."""
