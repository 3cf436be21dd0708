"""torch.compile works in the middle of a pass, when memory is fullest, and what it takes of the host is no tensor."""

import threading
import weakref

from zcore_gemini import _torch_private as private
from zcore_gemini._activations.keeper import Keeper

_NEEDED = 64 << 20  # bytes. Compiling one block took up to half of this.


class CompilerRoom:
    """Has one engine's activations make way whenever its training thread compiles."""

    def __init__(self) -> None:
        self._keepers: dict[int, Keeper] = {}  # by that thread

    def keep(self, keeper: Keeper) -> None:
        """Call it for each pass, since `torch.compiler.reset` undoes it."""
        self._keepers = {threading.get_ident(): keeper}
        _rooms.add(self)
        private.before_compiling(_make_all_rooms)

    def make(self) -> None:
        if keeper := self._keepers.get(threading.get_ident()):  # one that holds nothing is false
            keeper.step_aside(_NEEDED)

    def close(self) -> None:
        self._keepers = {}


_rooms = weakref.WeakSet[CompilerRoom]()


def _make_all_rooms(about: object) -> None:
    for room in list(_rooms):
        room.make()
