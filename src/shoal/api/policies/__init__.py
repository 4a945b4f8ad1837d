"""A trained policy: loading, scoring, drawing and exporting it, and playing it against others."""
