"""What happens when an interrupt leaves the engine's code. See the note on re-entry and interrupts."""

import attrs
import torch

from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.gathers import Gathers
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.reduction import Reduction
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.training.pager import ReadChecks


@attrs.define(eq=False)
class Recovery:
    """Throws away all that is transient, if the engine can go on at all."""

    _peers: Peers
    _catalog: Catalog
    _residency: Residency
    _passes: Passes
    _gathers: Gathers
    _reduction: Reduction
    _checks: ReadChecks

    def after(self, error: BaseException) -> None:
        if self._peers.interrupted(error):
            if self._peers.device.type != "cpu":
                torch.accelerator.synchronize(self._peers.device)  # before unfinished transfers lose their buffers
            self._checks.ever_interrupted = True
            self._passes.recover()
            self._gathers.recover()
            self._residency.recover()
            self._reduction.recover()
            self._catalog.free_all_dropped()
