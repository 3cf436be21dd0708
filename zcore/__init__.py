import pluggy

from zcore._errors import ZcoreError

hookimpl = pluggy.HookimplMarker("zcore")
__all__ = ["ZcoreError", "hookimpl"]
