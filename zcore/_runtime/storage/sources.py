"""What stands behind a paged tensor: flat memory that is real only some of the time.

Note: lending
All paged tensors over one source are views of one *hollow* storage, which has a size and no memory. While the source is
resident, that storage is pointed at the real memory, so that native code which takes a pointer finds the values.
"""

import weakref
from collections.abc import Callable, Sequence

import torch

from zcore._runtime.storage.slots import ShardSlot
from zcore._torch.layout import Layout
from zcore._torch.lending import lend_memory
from zcore._torch.modes import unobserved
from zcore._torch.tensors import hollow_tensor, no_torch_dispatch


class Source:
    """The flat memory that a paged tensor and its views share."""

    origins: Sequence["Source"] = ()
    """What it is a copy of."""
    copies: "weakref.WeakSet[Source] | None" = None
    """What has been made from it, and is resident only while it is."""
    packed: "Source | None" = None
    """For an RNN's last weight: all of them in one buffer, until one leaves or changes."""
    is_withheld = False
    """Whether it is resident, but not to be read until its update has been waited for."""
    _hollow: torch.Tensor | None = None
    _storage: torch.UntypedStorage | None = None  # the hollow tensor's
    _take_back: Callable[[], None] | None = None

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.layout, self.dtype, self.device = layout, dtype, device
        self.numel = layout.shape.numel()
        self.whole: torch.Tensor | None = None
        """Its values while it is resident."""

    def load(self) -> torch.Tensor:
        """Become resident with no other rank's help. A store cannot: the pager brings that in."""
        raise NotImplementedError

    def make_real(self) -> None:
        """Stop depending on any origins."""

    def hollow(self, cls: type[torch.Tensor]) -> torch.Tensor:
        """A tensor with this layout over the storage that all of the source's tensors share."""
        if self._hollow is None:
            self._hollow = hollow_tensor(cls, self.numel, self.dtype, self.device)
            self._storage = self._hollow.untyped_storage() if self.numel else None
            self._lend()
        with no_torch_dispatch():
            return self.layout.view(self._hollow)

    def show(self, whole: torch.Tensor) -> None:
        """Become resident, with these values."""
        if self.whole is not None:
            self.hide()
        self.whole = whole
        self._lend()

    def hide(self) -> None:
        """Stop being resident. The memory lives on for as long as an operator still uses it."""
        take_back, self._take_back = self._take_back, None  # first, since a second call would lend the memory again
        if take_back is not None:
            take_back()
        self.whole = self.packed = None
        self.is_withheld = False
        for copy in self.copies or ():
            copy.hide()

    def withhold(self) -> None:
        """Stay resident, but lend nothing, so that native code cannot read half of an update through its pointer."""
        whole = self.whole
        self.hide()
        self.whole, self.is_withheld = whole, True

    def lend_again(self) -> None:
        self.is_withheld = False
        self._lend()

    def keep_copies(self) -> None:
        """Make copies of this source real, because it is about to change."""
        self.packed = None
        for copy in list(self.copies or ()):
            copy.make_real()

    def _lend(self) -> None:
        if self._storage is not None and self.whole is not None:
            self._take_back = lend_memory(self._storage, self.whole)


class Parked(Source):
    """A whole tensor of this rank's own, in a tier. Once it is used it stays resident, so edits are kept."""

    def __init__(self, like: torch.Tensor, slot: ShardSlot) -> None:
        super().__init__(Layout.of(like), like.dtype, like.device)
        self.slot = slot

    def peek(self) -> torch.Tensor:
        """Its values, without becoming resident."""
        return self.slot.read().to(self.device) if self.whole is None else self.whole

    def load(self) -> torch.Tensor:
        if (whole := self.whole) is None:
            with unobserved():
                self.show(whole := self.peek())
        return whole


class Copy(Source):
    """Made from weights, as a cast is. Autograd may keep it for backward, so it is resident only while they are."""

    origins: list[Source]

    def __init__(
        self, origins: Sequence[Source], make: Callable[[], torch.Tensor], layout: Layout, dtype: torch.dtype
    ) -> None:
        """`make` gives the values, flat."""
        super().__init__(layout, dtype, origins[0].device)
        self.origins, self._make = list(origins), make
        for origin in self.origins:
            if origin.copies is None:
                origin.copies = weakref.WeakSet()
            origin.copies.add(self)

    def load(self) -> torch.Tensor:
        if (whole := self.whole) is None:
            self.show(whole := self._make())
        return whole

    def hide(self) -> None:
        super().hide()
        if self.origins and self.origins[-1].packed is self:
            self.origins[-1].packed = None

    def make_real(self) -> None:
        if self.origins:
            whole = self.load()
            self._make = lambda: whole
        while self.origins:
            copies = self.origins.pop().copies
            assert copies is not None
            copies.discard(self)


class SharedCopy(Copy):
    """An exact copy, for which `make` gives its origin's own memory. It gets its own once either is about to change."""

    def make_real(self) -> None:
        if self.origins:
            with unobserved():
                self.show(self.load().clone())
        super().make_real()
