"""Turns a user's model into a prepared one, and follows its calls."""
