"""A trained policy: loading, evaluating and rendering it, and playing it against others."""
