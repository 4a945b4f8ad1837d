"""Statistics, plots and pages."""
