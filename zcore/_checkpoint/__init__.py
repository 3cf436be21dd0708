"""Sharded checkpoints: their format, saving, loading and exporting."""
