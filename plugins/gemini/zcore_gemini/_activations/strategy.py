"""The `zcore.ActivationStrategy` that is named "auto"."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._activations.beside import Beside
from zcore_gemini._activations.blocks import blocks_of
from zcore_gemini._activations.calm import Calm, Demand, Lengths, sizes_by_values
from zcore_gemini._activations.compiler import CompilerRoom
from zcore_gemini._activations.costs import Costs
from zcore_gemini._activations.keeper import Keeper
from zcore_gemini._activations.tape import Tape
from zcore_gemini._deferred.deferrer import Deferrer
from zcore_gemini._fused_attention import can_be_divided, in_parts, size_with_results
from zcore_gemini._watcher import MemoryWatcher

_EARLY = 16  # at most one part in this many of the device is cleared for the block after the one that starts
_SLACK = 256  # one part in this many of the device: what may be in use beyond what was when a pass like this fitted


class AutoActivations(zcore.ActivationStrategy):
    """Fits activations and logits to the budget. docs/activations.md tells how."""

    sees_views = False

    def __init__(self) -> None:
        self._names = weakref.WeakKeyDictionary[torch.nn.Module, str]()
        self._blocks = weakref.WeakSet[torch.nn.Module]()
        self._unvisited = weakref.WeakSet[torch.nn.Module]()  # the blocks that this pass has not run
        self._calm, self._lengths = Calm(), Lengths()
        self._compiler_room = CompilerRoom()
        self._running: list[str] = []
        self._block: torch.nn.Module | None = None
        self._tape: Tape | None = None
        self._counts = defaultdict[str, Counter[str]](Counter)
        self._last_counts: Mapping[str, Mapping[str, int]] = {}
        self._shortages = 0  # the watcher's count, when it was last looked at
        self._was_short = self._is_short = False  # in the last step, and in this one
        self._saved_before = self._growth = 0

    def setup(self, memory: zcore.Memory, stash: zcore.Stash, watcher: zcore.Watcher | None) -> zcore.Watcher:
        memory.keep_margin()
        own = watcher if isinstance(watcher, MemoryWatcher) else MemoryWatcher(memory, evicts=False, guards=False)
        self._watcher, self._memory, self._stash, self._costs = own, memory, stash, Costs(memory.device)
        self._keeper = own.evictor.activations = Keeper(own, stash, self._costs, memory.device, self._count)
        self._deferrer = Deferrer(self._keeper, stash, memory.device, self._count)
        self._keeper.first_to_go = self._deferrer.next_to_go
        return own if watcher is own else Beside(own, watcher)

    def prepared(self, model: torch.nn.Module) -> None:
        self._names.update({module: name or type(model).__name__ for name, module in model.named_modules()})
        self._blocks |= {block for block in blocks_of(model) if list(block.parameters())}  # no other is entered
        self._calm.forget()

    def follows(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> bool:
        self._running, self._block, self._tape = [], None, None
        self._look_for_shortages()
        self._calm.settle(only_evaluations=True)
        gauge = self._watcher.gauge
        demand = Demand.of(module, inputs, gauge.used())
        if torch.is_grad_enabled():
            self._lengths.note(demand.elements)
        is_known_to_fit = self._calm.is_known_to_fit(demand, gauge.capacity // _SLACK, gauge.could_double)
        follows = self._is_pending() or not is_known_to_fit
        if follows:
            if not self._calm.is_erratic:
                self._unvisited = weakref.WeakSet(each for each in module.modules() if each in self._blocks)
            self._calm.watch(demand)
            self._costs.begin_pass()
            self._keeper.begin_pass()
            self._deferrer.begin_pass()
            if gauge.overhead:  # the budget is the process's
                self._compiler_room.keep(self._keeper)
        self._watcher.begin_pass(is_known_to_fit=not follows, is_the_longest=self._lengths.have_risen())
        return follows

    def enter(self, module: torch.nn.Module) -> None:
        self._running.append(self._names.get(module, type(module).__name__))
        self._unvisited.discard(module)
        if self._block is not None:
            return
        self._keeper.block = self._running[-1]
        if module in self._blocks:
            self._block, self._saved_before = module, self._keeper.saved_bytes
            self._deferrer.begin_block()
            if torch.is_grad_enabled():
                self._tape = Tape(self._keeper, self._stash, self._costs, self._memory.device)
                self._make_room_ahead()

    def leave(self, module: torch.nn.Module, output: Any) -> None:
        del self._running[-1:]
        if module is self._block:
            tape, self._block, self._tape = self._tape, None, None
            self._growth = self._keeper.saved_bytes - self._saved_before
            self._deferrer.end_block(output)
            if tape is not None:
                tape.end(output)
        if self._block is None and self._running:
            self._keeper.block = self._running[-1]
        if not self._running and output is not None and self._unvisited:
            self._calm.is_erratic = True

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        self._deferrer.saving(tensor)
        if not self._keeper.is_plain(tensor):
            return super().pack(tensor)
        return self._keeper.pack(tensor, None if self._tape is None else self._tape.saving(tensor))

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        deferrer, tape = self._deferrer, self._tape
        if deferrer.may_defer(op) and not self._memory.busy:
            deferred = deferrer.defer(op, args, kwargs, self._keeper.block, in_a_block=self._block is not None)
            if deferred is not None:
                self._calm.doubt()
                return deferred
        if can_be_divided(op, args) and not self._keeper.has_room(size_with_results(op, args)):
            self._calm.doubt()
            return in_parts(op, args, self._keeper.capacity, self._stash.run)
        if self._block is not None and sizes_by_values(op):
            self._calm.is_erratic = True
        is_recorded = tape is not None and tape.can_record(op, args, kwargs)
        for tensor in private.may_write_to(op, args, kwargs):
            deferrer.before_write(tensor)
            if not (is_recorded and tensor is args[0]):  # the tape needs those values first
                self._keeper.before_write(tensor)
                if tape is not None:
                    tape.forget(tensor)
        return tape.record(op, args, kwargs) if tape is not None and is_recorded else NotImplemented

    def before_step(self) -> bool:
        self._look_for_shortages()
        self._calm.settle()
        self._deferrer.before_step()
        self._was_short, self._is_short = self._is_short, False
        self._last_counts, self._counts = self._counts, defaultdict(Counter)
        if self._lengths.have_fallen():
            self._watcher.measure_the_next_step()
        self._watcher.is_needed = self._is_pending()
        return self._watcher.is_needed

    def report(self) -> Mapping[str, Mapping[str, int]]:
        return self._last_counts

    def close(self) -> None:
        self._compiler_room.close()

    def _is_pending(self) -> bool:
        """Whether anything is yet to be computed from an earlier pass, so that every write has to be seen."""
        return bool(self._keeper) or self._deferrer.is_pending()

    def _count(self, block: str, way: str, size: int) -> None:
        self._counts[block][way] += size
        self._is_short = True
        self._calm.fall_short()

    def _look_for_shortages(self) -> None:
        if self._shortages != self._watcher.evictor.shortages:
            self._shortages, self._is_short = self._watcher.evictor.shortages, True
            self._calm.fall_short()

    def _make_room_ahead(self) -> None:
        """An allocator that runs out waits for the whole device. Copies that start a block early overlap instead."""
        if self._memory.enforced and (self._is_short or self._was_short):
            early = min(self._growth, self._watcher.gauge.capacity // _EARLY)
            self._watcher.make_room(self._growth + early, only_activations=True)
