"""Keeps what backward will need: on the device while there is room, and else in another tier or as a recipe."""

import functools
import heapq
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable

import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._activations.costs import Costs
from zcore_gemini._activations.replay import Replay
from zcore_gemini._activations.values import Held, Result, View, WeightOperand, alias, if_alive, memory_of
from zcore_gemini._evictor import Offer
from zcore_gemini._watcher import MemoryWatcher

_SMALLEST = 1 << 10  # bytes of a storage that is worth evicting
_NEGLIGIBLE = 1 << 16  # nor is one below one part in this many of the device
_AHEAD = 8  # one part in this many of the device may be on its way back
_GIVEN_UP = (
    "This graph is from before a batch ran out of memory, and a later pass has taken the room of what it saved. "
    "Run its forward pass again."
)


class _Queue:
    """Held storages in the order of a key. One that has died, or has left the device, drops out."""

    def __init__(self, belongs: Callable[[Held], bool]) -> None:
        self._belongs = belongs
        self._heap: list[tuple[float, int, weakref.ref[Held]]] = []
        self._ties = itertools.count()

    def push(self, key: float, held: Held) -> None:
        heapq.heappush(self._heap, (key, next(self._ties), weakref.ref(held)))

    def first(self, is_ready: Callable[[Held], bool] = lambda _: True) -> Held | None:
        heap, passed, found = self._heap, [], None
        while heap and found is None:
            held = heap[0][2]()
            if held is None or not self._belongs(held):
                heapq.heappop(heap)
            elif is_ready(held):
                found = held
            else:
                passed.append(heapq.heappop(heap))
        for entry in passed:
            heapq.heappush(heap, entry)
        return found

    def tidy(self) -> None:
        self._heap = [entry for entry in self._heap if entry[2]() is not None]
        heapq.heapify(self._heap)


class Keeper:
    """Nothing is evicted until the watcher asks."""

    def __init__(
        self, watcher: MemoryWatcher, stash: zcore.Stash, costs: Costs, device: torch.device, count: Callable[..., None]
    ) -> None:
        """`count` is told the block, the way and the size of each eviction."""
        self._watcher, self._stash, self._costs, self._device, self._count = watcher, stash, costs, device, count
        self._smallest = max(_SMALLEST, watcher.gauge.capacity // _NEGLIGIBLE)
        self._numbers = itertools.count()
        self._by_storage = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Held]]()
        self._weights = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[WeightOperand]]()
        self._all = weakref.WeakSet[Held]()
        self._returned = weakref.WeakSet[Held]()
        self._cheapest = _Queue(lambda held: self._is_untouched(held) and held.cost is not None)
        self._oldest = _Queue(self._is_untouched)
        self._newest_away = _Queue(lambda held: held.memory is None and held.arrival is None)
        self._too_large = math.inf  # the least size that no other tier has had room for
        self._leftovers = weakref.WeakSet[Held]()  # from before the last refusal
        self._refusals = 0  # the watcher's count, as the last pass began
        self.block = ""
        """The name of the one that is running."""
        self.saved_bytes = 0
        """A running total."""
        self.first_to_go: Callable[[], Callable[[], int] | None] = lambda: None
        """Gives what to evict before any saved tensor, if there is anything."""

    def __bool__(self) -> bool:
        """Whether any backward is still to come."""
        return bool(self._all)

    def is_plain(self, tensor: torch.Tensor) -> bool:
        """Whether its storage and its `View` are all that there is to it."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return False
        special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        return tensor.device == self._device and not special

    def begin_pass(self) -> None:
        if self._refusals != self._watcher.refusals:
            self._refusals, self._leftovers = self._watcher.refusals, self._all.copy()
        self._too_large = math.inf
        for queue in (self._cheapest, self._oldest, self._newest_away):
            queue.tidy()

    def pack(self, tensor: torch.Tensor, result: Result | None) -> Callable[[], torch.Tensor]:
        """`result` says how the running block computed it, if it did."""
        if result is None and tensor.untyped_storage().nbytes() < self._smallest:
            return functools.partial(alias, alias(tensor))
        held, view = self._hold(tensor), View.of(tensor)
        if result is not None:
            held.result, result.saved = result, weakref.ref(held)
        return lambda: view.over(self._unpack(held))

    def as_input(self, tensor: torch.Tensor) -> Result:
        """Keep a tensor for as long as anything may be recomputed from it."""
        held = self._hold(tensor)
        if (result := if_alive(held.as_input)) is None:
            result = Result(held.size, kept=held)
            held.as_input, held.cost = weakref.ref(result), None  # or recomputing would reach back through every block
        return result

    def as_weight(self, weight: torch.Tensor) -> WeightOperand:
        values = weight.detach() if weight.is_leaf else weight  # only a leaf's `.data` can be replaced
        operand = WeightOperand(values, weight, private.version_of(weight))
        self._weights.setdefault(weight.untyped_storage(), weakref.WeakSet()).add(operand)
        return operand

    def may_recompute(self, held: Held, seconds: float) -> None:
        if held.as_input is None and held.size >= self._smallest:
            held.cost = seconds / held.size
            self._cheapest.push(held.cost, held)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Autograd goes on seeing the storage, as it would with no hooks. Recipes need the values that it had."""
        if self._stash.is_weight(tensor):
            for operand in self._weights.pop(tensor.untyped_storage(), ()):
                operand.values, operand.original = self._stash.gathered(operand.values).clone(), None
        held = if_alive(self._by_storage.get(tensor.untyped_storage())) if self.is_plain(tensor) else None
        if held is None or held.memory is None:
            return
        if held.result is not None:
            held.result.saved = held.result = held.cost = None
        if (result := if_alive(held.as_input)) is not None:
            result.kept, held.as_input = self._hold(held.memory.clone()), None

    @property
    def capacity(self) -> int:
        """For tensors. On the CPU the process itself has a part of the budget."""
        return max(self._watcher.gauge.capacity - self._watcher.gauge.overhead, 0)

    def has_room(self, size: int, after_evicting: bool = False) -> bool:
        gauge = self._watcher.gauge
        if not gauge.lacks(size):
            return True
        if not after_evicting:
            return False
        rest = size - self._evictable()
        return not gauge.lacks(rest) or not gauge.lacks(rest - self._watcher.evictor.movable())  # which is slow

    def has_room_beside_shards(self, size: int) -> bool:
        return self.has_room(size) and self.has_room(size + self._watcher.promised_to_shards())  # which is slow

    def step_aside(self, size: int) -> None:
        """Evict activations until that many more bytes fit."""
        self._watcher.allow_for(size, only_activations=True)

    def next_to_go(self) -> Offer | None:
        if (evict := self.first_to_go()) is not None:
            return Offer(self._watcher.unit, True, evict)
        cheapest = self._cheapest.first(_is_unused)
        if cheapest is not None and self._beats_a_transfer(cheapest):
            return Offer(cheapest.unit, True, functools.partial(self._drop, cheapest))
        oldest = self._oldest.first(lambda held: self._can_move(held) and _is_unused(held))
        if oldest is not None:
            return Offer(oldest.unit, False, functools.partial(self._move, oldest))
        if cheapest is not None:
            return Offer(cheapest.unit, False, functools.partial(self._drop, cheapest))
        # What has come back is needed soon, so it goes last.
        for held in sorted(self._returned, key=lambda held: held.number):
            if held.arrival is not None or (held.memory is not None and _is_unused(held)):
                if held.stashed is None and self._can_move(held):
                    return Offer(held.unit, False, functools.partial(self._move, held), has_come_back=True)
                if held.stashed is not None or held.cost is not None:
                    return Offer(held.unit, False, functools.partial(self._drop, held), has_come_back=True)
        return None

    def give_up_leftovers(self) -> bool:
        """A module may keep the graph of a refused pass alive, as through a loss of its own. That must bar no other."""
        leftovers = list(filter(_is_unused, self._leftovers))
        for held in leftovers:
            held.memory, held.is_given_up = None, True
            self._returned.discard(held)
        return bool(leftovers)

    def recomputable(self) -> int:
        """The bytes here that could be dropped, less the room for one block's to come back. It may be negative."""
        candidates, by_block = [held for held in self._all if held.cost is not None], Counter[str]()
        for held in candidates:
            by_block[held.block] += held.size
        present = sum(held.size for held in candidates if self._is_untouched(held) and _is_unused(held))
        return present - max(by_block.values(), default=0)

    def _evictable(self) -> int:
        """The bytes that could leave the device, if nothing else were using them."""
        too_large = self._too_large if self._watcher.evictor.has_a_refuge() else 0
        present = (held for held in self._all if held.memory is not None)
        return sum(held.size for held in present if held.size < too_large or held.cost is not None)

    def _hold(self, tensor: torch.Tensor) -> Held:
        storage = tensor.untyped_storage()
        held = if_alive(self._by_storage.get(storage))
        if held is None or held.memory is None or held.size != storage.nbytes():
            held = Held(memory_of(tensor), storage.nbytes(), next(self._numbers), self.block, self._watcher.unit)
            self._by_storage[storage] = weakref.ref(held)
            self._all.add(held)
            if held.size >= self._smallest:
                self._oldest.push(held.number, held)
                self.saved_bytes += held.size
        else:
            self._leftovers.discard(held)
        return held

    def _is_untouched(self, held: Held) -> bool:
        return held.memory is not None and held not in self._returned

    def _can_move(self, held: Held) -> bool:
        return held.size < self._too_large

    def _put(self, held: Held) -> zcore.Stashed | None:
        assert held.memory is not None
        stashed = self._stash.put(held.memory, held.block)
        if stashed is None:
            self._too_large = held.size
        return stashed

    def _beats_a_transfer(self, held: Held) -> bool:
        """A move is timed on this very tensor, unless one of about its size has been.

        A small one's time is mostly latency. And only a second copy finds its buffer pinned, as later steps will.
        """
        assert held.cost is not None
        kind = "move", held.size.bit_length()
        while self._can_move(held) and not self._costs.is_known(kind):
            self._costs.run(kind, functools.partial(self._put, held), held.size)
        return not self._can_move(held) or held.cost < 2 * self._costs.seconds(kind)

    def _drop(self, held: Held) -> int:
        if held.stashed is not None:
            self._newest_away.push(-held.number, held)
        elif held not in self._returned:
            self._count(held.block, "recomputed", held.size)
        held.memory = held.arrival = None
        self._returned.discard(held)
        return held.size

    def _move(self, held: Held) -> int:
        held.stashed = self._put(held)
        if held.stashed is None:
            return 0
        self._count(held.block, f"moved to {held.stashed.tier}", held.size)
        return self._drop(held)

    def _unpack(self, held: Held) -> torch.Tensor:
        memory = self._fetch(held)
        self._read_ahead()
        return memory

    def _fetch(self, held: Held) -> torch.Tensor:
        if held.is_given_up:
            raise zcore.ZcoreError(_GIVEN_UP)
        if held.memory is None and held.stashed is None:
            assert held.result is not None
            return Replay(self._device, self._fetch, self._put_back).compute(held.result)
        if held.memory is None:
            assert held.stashed is not None
            arrival, held.arrival = held.arrival, None
            if arrival is None:
                self._watcher.expect_tensor(held.size)
                arrival = held.stashed.start_reading()
            self._put_back(held, arrival())
        assert held.memory is not None
        return alias(held.memory)  # which keeps it from being evicted

    def _put_back(self, held: Held, memory: torch.Tensor) -> None:
        held.memory, self._too_large = alias(memory), math.inf
        self._watcher.gauge.note(memory)
        self._returned.add(held)

    def _read_ahead(self) -> None:
        """Backward needs things in about the reverse of the order in which they were saved."""
        gauge = self._watcher.gauge
        while (held := self._newest_away.first()) is not None:
            ahead = held.size + sum(each.size for each in self._returned if each.arrival is not None)
            if ahead > gauge.capacity // _AHEAD or gauge.lacks(ahead + gauge.capacity // _AHEAD):
                return
            assert held.stashed is not None
            held.arrival = held.stashed.start_reading()
            self._returned.add(held)


def _is_unused(held: Held) -> bool:
    """Whether letting go of it would free its memory."""
    return held.memory is not None and not private.memory_is_shared(held.memory)
