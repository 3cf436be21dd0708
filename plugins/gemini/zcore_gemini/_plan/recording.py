"""One forward and backward pass of the plain model, on weights that have shapes and no memory."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch.utils.checkpoint import checkpoint

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._meters import LiveBytes
from zcore_gemini._plan import adapters, shapes
from zcore_gemini._plan.eviction import Eviction
from zcore_gemini._plan.job import AUTOCAST, KERNELS, Job
from zcore_gemini._plan.kernels import computing_as
from zcore_gemini._plan.routing import Routing, with_masks_as_indices
from zcore_gemini._plan.shapes import Shape
from zcore_gemini._plan.world import MirrorWorld, divide
from zcore_gemini._targets import DTYPES, Target, Workload, blaming

_REAL = 1 << 22  # bytes up to which a tensor that depends on no weight is computed
MOST_TOKENS = _REAL  # an integer counts as one byte there, because models look at positions and masks
_SHAPE_ONLY = {getattr(torch.ops.aten, name) for name in ("empty_like", "zeros_like", "ones_like", "new_zeros")}


class Event(NamedTuple):
    """Something that the engine would react to, and the activations that lead up to it."""

    kind: Literal["read", "gradient", "end"]
    parameter: str
    peak: int
    """Since the event before."""
    live: int
    to_move: int = 0
    """What more the peak would be if saved tensors could only be recomputed, and not moved."""
    to_evict: int = 0
    """What more it would be if they all stayed."""


@attrs.frozen
class Recording:
    """The order in which one step reads weights and makes gradients, with its activations in between."""

    model: torch.nn.Module
    """On the meta device, as it was built."""
    parameters: int
    """Its elements before any quantization or adapter of the job's."""
    sizes: dict[str, tuple[int, int]]
    """Each parameter's elements on the ranks that gather it, and the bytes of one in the job's precision."""
    parts: dict[str, int]
    """How many the topology cuts a parameter into, where it does."""
    exchanged: int
    """The bytes that the topology sends in one forward and backward pass."""
    input_shape: tuple[int, ...]
    sequence: int | None
    """The input's length, if it has one."""
    forward: list[Event]
    backward: list[Event]
    tiled: int
    """The bytes of the wide tensors that were never made."""
    largest_block: int
    """The most bytes that one block could recompute."""
    record_evicting: "Callable[[], Recording] | None"
    """Gives the same pass with the most that `activations="auto"` can do. None for a recording that is that."""


def record(target: Target, job: Job, evicting: bool = False) -> Recording:
    advice = "Its constructor must not read values or load a checkpoint: build it from its configuration."
    with blaming(f"{target.name} could not be built on the meta device", advice), torch.device("meta"):
        workload = target.build(job.batch, job.sequence)
        model, parameters = workload.model, sum(parameter.numel() for parameter in workload.model.parameters())
        adapters.apply_to(model, job, target.name)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise zcore.ZcoreError(f"{target.name} has no parameter that needs a gradient, so there is nothing to train.")
    if job.quantize and not job.lora:
        raise zcore.ZcoreError("Quantized weights are frozen. Give --lora too, with the rank of an adapter.")
    if job.checkpointing:
        _checkpoint_blocks(model, target.name)
    world = MirrorWorld(job.ranks)
    parts = divide(model, job, world)
    units = job.units(model, parts)
    recorder, kernels = _Recorder(), KERNELS[job.device]
    if evicting:
        capacity = job.capacities[job.tier("device")]
        for_tensors = max(capacity - job.process_memory * (job.device == "cpu"), 0)
        recorder.evict(for_tensors, sum(job.capacities.values()) - capacity, _immovable(job, units))
    advice = "Check that it runs in plain PyTorch with this input."
    failure = f"{target.name} could not be run without its weights"
    dtypes = {name: dtype for unit in units for name, dtype in zip(unit.parameters, unit.dtypes, strict=True)}
    standing_in = recorder.standing_in(model, dtypes, parts, world.own_parts)
    with blaming(failure, advice), _quietly(), standing_in, computing_as(kernels):
        tensors = dict(model.named_parameters()) | adapters.inner_tensors(model)
        sizes = {name: (world.own_part(tensors[name]).numel(), tensors[name].itemsize) for name in dtypes}
        if job.precision in ("bf16", "fp16"):
            zcore.match_input_dtypes(model)
        forward, backward = recorder.run(workload, job.precision, target.name)
    shape = next((tuple(tensor.shape) for tensor in private.tensors_in(workload.data)), ())
    again = None if evicting else functools.cache(functools.partial(record, target, job, evicting=True))
    return Recording(
        model,
        parameters,
        sizes,
        parts,
        world.exchanged,
        shape,
        workload.sequence,
        forward,
        backward,
        recorder.tiled,
        recorder.largest_block,
        again,
    )


def _immovable(job: Job, units: Sequence[zcore.UnitInfo]) -> int:
    """The shards that the device has to hold, roughly. It decides only whether MLPs run in tiles."""
    if job.device != "cpu" or "disk" in job.capacities:
        return 0
    return sum(unit.weights + unit.gradients + unit.masters + unit.states for unit in units)


class _Recorder(private.TorchDispatchMode):
    """Positions and masks stay real, because models look at their values to choose a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._real, self._shapes, self._peak = LiveBytes(torch.device("cpu")), LiveBytes(torch.device("meta")), 0
        self._names: dict[torch.UntypedStorage, str] = {}
        self._events: list[Event] = []
        self._routing = Routing()
        self._eviction: Eviction | None = None
        self._unmoved = self._unevicted = 0  # the peak, with what was moved; and with all that was evicted

    @property
    def tiled(self) -> int:
        return 0 if self._eviction is None else self._eviction.tiled

    @property
    def largest_block(self) -> int:
        return 0 if self._eviction is None else self._eviction.largest_block

    def evict(self, capacity: int, refuge: int, immovable: int) -> None:
        self._eviction = Eviction(capacity, refuge, lambda: immovable + self._live(), self._note)

    def run(self, workload: Workload, precision: str, name: str) -> tuple[list[Event], list[Event]]:
        dtype = torch.float32 if precision == AUTOCAST else DTYPES[precision]

        def given(tensor: torch.Tensor) -> torch.Tensor:
            low = dtype != torch.float32 and tensor.is_floating_point()
            self._note(made := _like(tensor, dtype if low else tensor.dtype))
            return made

        workload = attrs.evolve(workload, data=private.tree_map_only(torch.Tensor, given, workload.data))
        try:
            with self, torch.enable_grad(), contextlib.ExitStack() as stack:
                call = torch.autocast("cpu", torch.bfloat16, enabled=precision == AUTOCAST)(workload.model)
                if self._eviction is not None:
                    stack.enter_context(self._eviction.applied_to(workload.model, self._is_weight))
                    call = self._eviction.saving(call)
                loss = workload.loss(call)
                self._mark("end")
                forward, self._events = self._events, []
                private.backward_under_modes(loss)
                self._mark("end")
        except private.NEEDS_VALUES as error:
            raise zcore.ZcoreError(
                f"What {name} computes depends on its weights' values (at {error.func}), so it cannot be planned "
                "without them. `zcore trace` measures it on real weights."
            ) from error
        return forward, self._events

    @contextlib.contextmanager
    def standing_in(
        self,
        model: torch.nn.Module,
        dtypes: Mapping[str, torch.dtype],
        parts: Mapping[str, int],
        own_parts: dict[torch.Tensor, torch.Tensor],
    ) -> Iterator[None]:
        """It fills `own_parts`, for the stand-ins of the parameters that have `parts`."""
        stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        inner = adapters.inner_tensors(model)
        in_place = {
            name: each for name, each in inner.items() if name in dtypes
        }  # since layers keep references to them
        for name, parameter in model.named_parameters():
            if zcore.weight_format(parameter) is not None:
                stand_ins[parameter] = parameter
                in_place |= {name: parameter} if name in dtypes else {}
                continue
            stand_in = stand_ins[parameter] = self._stand_in(name, parameter, _shape_like(parameter, dtypes[name]))
            if parts.get(name, 1) > 1:
                part = _shape_like(parameter.chunk(parts[name])[0], dtypes[name])
                own_parts[stand_in] = self._stand_in(name, parameter, part)
        tables = [table for module in model.modules() for table in (*private.tables_of(module), vars(module))]
        slots = [(table, key, v) for table in tables for key, v in table.items() if isinstance(v, torch.Tensor)]
        for table, key, value in slots:
            if value not in stand_ins:
                stand_ins[value] = _like(value, value.dtype)
                self._note(stand_ins[value])
            table[key] = stand_ins[value]
        swaps = [(each, self._stand_in(name, each, _shape_like(each, each.dtype))) for name, each in in_place.items()]
        for pair in swaps:
            private.swap(*pair)
        try:
            yield
        finally:
            for pair in swaps:
                private.swap(*pair)
            for table, key, value in slots:
                table[key] = value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(each, Shape) for each in types):
            return NotImplemented  # a deferred tensor comes back here in tiles
        if not types and self._routing.concerns(private.operands(args, kwargs)):
            self._routing.follow(list(_flat([result := op(*args, **kwargs)])))
        elif not types:
            result = op(*args, **kwargs) if op.is_view else _real_if_small(op, args, kwargs)
        else:
            for tensor in () if op.is_view or op.overloadpacket in _SHAPE_ONLY else _flat([*args, *kwargs.values()]):
                if isinstance(tensor, Shape) and (name := self._names.get(tensor.meta.untyped_storage())):
                    self._mark("read", name)
            result = shapes.run(op, with_masks_as_indices(op, args), kwargs)
            result = self._routing.with_real_choices(op, args, kwargs, result)
        for tensor in () if op.is_view else _flat([result]):
            self._note(tensor)
        return result

    def _stand_in(self, name: str, parameter: torch.Tensor, shape: Shape) -> torch.Tensor:
        self._names[shape.meta.untyped_storage()] = name
        stand_in = private.standing_for(parameter, shape)
        if parameter.requires_grad:
            stand_in.register_post_accumulate_grad_hook(functools.partial(self._take_gradient, name))
        return stand_in

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Shape) and tensor.meta.untyped_storage() in self._names

    def _live(self) -> int:
        return self._real.used() + self._shapes.used()

    def _note(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, Shape):
            self._real.note(tensor)
        elif tensor.meta.untyped_storage() not in self._names:
            self._shapes.note(tensor.meta)
        self._fold()

    def _fold(self) -> None:
        live = self._live()
        self._peak = max(self._peak, live)
        if self._eviction is not None:
            self._unmoved = max(self._unmoved, live + self._eviction.away["moved"])
            self._unevicted = max(self._unevicted, live + self._eviction.away.total())

    def _take_gradient(self, name: str, parameter: torch.Tensor) -> None:
        parameter.grad = None
        self._mark("gradient", name)

    def _mark(self, kind: Literal["read", "gradient", "end"], parameter: str = "") -> None:
        self._fold()
        more = (max(peak - self._peak, 0) for peak in (self._unmoved, self._unevicted))
        self._events.append(Event(kind, parameter, self._peak, self._live(), *more))
        self._peak = self._unmoved = self._unevicted = 0
        self._fold()


def _flat(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flat(value)


def _real_if_small(op: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.suppress(*private.NEEDS_VALUES):
        result = shapes.run(op, args, kwargs)
        if sum(_bulk(tensor, tensor.dtype) for tensor in _flat([result]) if isinstance(tensor, Shape)) > _REAL:
            return result
    return op(*args, **kwargs)


def _bulk(tensor: torch.Tensor, dtype: torch.dtype) -> int:
    return tensor.numel() * (dtype.itemsize if dtype.is_floating_point else 1)


def _like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """1 is a token, a label and an unmasked position."""
    small = _bulk(tensor, dtype) <= _REAL
    return torch.ones(tensor.shape, dtype=dtype) if small else _shape_like(tensor, dtype)


def _shape_like(tensor: torch.Tensor, dtype: torch.dtype) -> Shape:
    return Shape.of(torch.empty_like(tensor, dtype=dtype, device="meta", requires_grad=False))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log a traceback before they raise, and the error is reported anyway."""
    logger = logging.getLogger(private.FakeTensorMode.__module__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _can_checkpoint(model: torch.nn.Module) -> bool:
    return bool(getattr(model, "supports_gradient_checkpointing", False) or _blocks(model))


def _checkpoint_blocks(model: Any, name: str) -> None:
    if not _can_checkpoint(model):
        raise zcore.ZcoreError(
            f"--checkpointing found no ModuleList or Sequential of blocks in {name}. Leave it out, and call "
            "torch.utils.checkpoint in the model itself."
        )
    if getattr(model, "supports_gradient_checkpointing", False):
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        return
    for block in _blocks(model):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
        return list(module.children())
    return [block for child in module.children() for block in _blocks(child)]
