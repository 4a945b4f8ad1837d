"""Compiling functions, and keeping what has been compiled."""
