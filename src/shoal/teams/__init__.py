"""Opposing teams. Their learners and fixed players together are one `Algorithm`, which the one loop trains."""
