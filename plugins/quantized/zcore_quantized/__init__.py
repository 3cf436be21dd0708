"""Quantized weights and low-bit optimizers for zcore. The engine finds them by their classes."""

__all__: list[str] = []
