"""Encoders, recurrent cores, policies and critics."""
