"""The conformance kit: checks that any strategy must pass."""
