"""Collectors, the training cycle, evaluation and the run loop."""
