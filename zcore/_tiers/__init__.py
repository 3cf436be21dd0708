"""Puts shards where the placement says, and moves them when it changes."""
