"""Weights gathered in 8 bits."""
