"""Predicts the memory and traffic of a job: trace the plain model once, then replay that against the engine."""
