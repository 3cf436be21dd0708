"""Runs the user's optimizer over sharded weights."""
