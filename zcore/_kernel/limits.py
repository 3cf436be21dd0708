"""The fixed sizes that decide how much the engine holds at once."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:  # it imports torch
    from zcore._kernel.placement import UnitInfo


@attrs.frozen(kw_only=True)
class Limits:
    """The engine and the first-party plugins work by these, so a planner can predict their memory."""

    resident_units: int = 2
    """The units that stay gathered after their use."""
    gathers_in_flight: int = 2
    reduces_in_flight: int = 2
    update_elements: int = 1 << 25
    """The most that an element-wise optimizer is given in one call."""
    idle_buffers: int = 2
    """On the host, buffers that wait for reuse may raise the peak by this many of the largest."""
    bucketed_bytes: int = 1 << 18
    """Smaller tensors travel in one buffer. From this size on, packing costs more than one more message.

    It is also the least size at which a lone rank may keep a gradient with no copy.
    """
    staging_bytes: int = 64 << 20
    """The host memory through which a disk is read and written. An update on the host copies through no more."""

    def update_batch(self, units: Iterable["UnitInfo"]) -> int:
        """The elements that such a call is given, so that its temporaries and copies fit where a pass just has.

        A frozen unit has no gradients, but a quarter of its weights' room lets adapters take few calls.
        """
        room = max(max(unit.gradients, unit.weights // 4) for unit in units)
        return min(room // 4, self.update_elements)  # of fp32


LIMITS = Limits()
