"""Analyses of a recording's `hidden` units, for one agent."""
