"""Settings: their text, their declarations, and how the sources of them are merged."""
