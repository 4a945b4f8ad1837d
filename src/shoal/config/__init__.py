"""From what a user typed to validated settings."""
