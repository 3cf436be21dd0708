"""Tensor parallelism for zcore: ranks divide each matrix. Choose it with `topology="tensor"`."""

__all__: list[str] = []
