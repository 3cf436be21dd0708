"""This plugin overrides private names of other libraries. If one were renamed, an override would silently not run."""

import importlib.metadata

from zcore import ZcoreError

TESTED = {"transformers": "5.17 and 5.27", "accelerate": "1.16"}


def require(library: str, owner: object, *names: str) -> None:
    """Raise unless a class, module or object of that library has these names."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        label = getattr(owner, "__name__", type(owner).__name__)
        raise ZcoreError(
            f"In {library} {importlib.metadata.version(library)}, {label} has no {' or '.join(missing)}, which "
            f"zcore-transformers relies on. Install a version that it is tested with: {TESTED[library]}."
        )
