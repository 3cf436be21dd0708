"""Context parallelism for zcore: ranks divide each sequence. Choose it with `topology="context"`."""

__all__: list[str] = []
