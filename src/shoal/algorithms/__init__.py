"""The built-in algorithms. Each implements `shoal.Algorithm`."""
