"""Runs operators on paged tensors. How to treat each operator is worked out once.

A view stays paged, and so does a cast inside a pass. A write goes to the engine. Any other operator pages its operands
in, and runs on the plain tensors. Autograd saves the paged ones, so backward needs no special case.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import close_open_blocks
from zcore._runtime.messages import is_interrupt
from zcore._runtime.storage.sources import Copy, SharedCopy, Source
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Gathering, MasterStore, UnitStore, WeightStore
from zcore._runtime.tensor import averages, recurrent
from zcore._runtime.tensor.arguments import subclasses_in, substitute, tensors_in
from zcore._runtime.tensor.backing import Arguments, Keywords
from zcore._runtime.tensor.on_shards import ON_SHARDS
from zcore._runtime.tensor.paged import PagedTensor, paged, real, weight_of, whole_store
from zcore._torch.autocast import call_as_if_undispatched
from zcore._torch.autograd import in_backward
from zcore._torch.errors import is_about_sizes
from zcore._torch.layout import Layout
from zcore._torch.modes import EngineMode, hand_down, makes_fake_tensors, next_mode, unobserved
from zcore._torch.operators import (
    COMMON_VIEWS,
    COPIES,
    FLATTEN_RNN,
    RUN_RNN,
    UNDECLARED_VIEWS,
    Operator,
    arguments_of,
    can_decompose,
    decompose,
    is_composite,
    is_foreach,
    operator_name,
    returns_nothing,
    single_name,
    wait_for_collective,
)
from zcore._torch.tensors import as_subclass, is_copy_on_write, make_copy_on_write, no_torch_dispatch

_Handler = Callable[[Operator, Arguments, Keywords], Any]
_NEED_NO_VALUES = {
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    "is_same_size",
    "is_pinned",
    "is_set_to",
}
_CHANGE_GEOMETRY = {"resize_", "resize_as_", "set_"}
_UPDATE_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}  # their schemas omit the write
_handlers: dict[int, tuple[Operator, _Handler]] = {}
"""By the operator's `id`, since its hash runs Python. Holding it keeps that its own."""


def run_operator(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    if (known := _handlers.get(id(op))) is None:
        handler = _choose_handler(op)
        known = _handlers[id(op)] = op, functools.partial(_on_shards_or, handler) if op in ON_SHARDS else handler
    try:
        return known[1](op, args, kwargs)
    except RuntimeError as error:
        _explain_bytes_of_a_weight(error, op, [*args, *kwargs.values()])
        raise
    except BaseException as error:
        if is_interrupt(error):
            close_open_blocks(error)
        raise


def pass_on(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """`op(*args, **kwargs)` inside a handler. The dispatcher is slow to call Python, so the engine calls its own."""
    mode = next_mode()
    if isinstance(mode, EngineMode):
        subclasses = subclasses_in((*args, *kwargs.values()) if kwargs else args)
        if not subclasses:
            return hand_down(mode, op, args, kwargs)
        if not mode.height and all(issubclass(each, PagedTensor) for each in subclasses) and not makes_fake_tensors():
            return run_operator(op, args, kwargs)
    return call_as_if_undispatched(op, op, *args, **kwargs)


def is_blank_for(tensor: torch.Tensor, weight: object) -> bool:
    """Whether a tensor came from `empty_like` of this weight's parameter, and has not been touched since."""
    return getattr(tensor, "_zcore_blank_for", None) == id(weight) and is_copy_on_write(tensor)


def _explain_bytes_of_a_weight(error: RuntimeError, op: Operator, operands: Arguments) -> None:
    """An optimizer's state takes the dtype that its weights have during the step, which is that of their masters."""
    for tensor in tensors_in(operands) if is_about_sizes(error) else ():
        store = getattr(tensor, "_zcore_source", None)
        if isinstance(store, WeightStore) and store.master is not None and not tensor.is_floating_point():
            raise ZcoreError(
                f"{op} pairs the bytes of {store.name}, which is {store.dtype}, with those of another tensor: {error}. "
                'Optimizer state is fp32, like the master. Use precision="bf16-mixed", under which parameters are too.'
            ) from error


def _choose_handler(op: Operator) -> _Handler:
    if not isinstance(op, Operator):
        return _read
    name = operator_name(op)
    written = [(index, key) for index, (key, is_written) in enumerate(arguments_of(op)) if is_written]
    if op.namespace == "c10d":
        return _collective
    if name == "record_stream":
        return _read
    if name == "empty_like":
        return _blank
    if name in _NEED_NO_VALUES:
        return _without_values
    if name in _CHANGE_GEOMETRY or torch.Tag.inplace_view in op.tags:
        return _change_geometry
    if is_composite(op):
        return _composite
    if op.is_view or name in UNDECLARED_VIEWS:
        return _view
    if name in COPIES:
        return _copy
    if name in _UPDATE_STATISTICS:
        return _batch_norm
    if name == RUN_RNN:
        return _recurrent
    if name == FLATTEN_RNN:
        return _flatten_recurrent
    handler = functools.partial(_write, written) if written else _read
    if single_name(op) in ("lerp", "mul", "sub", "add") and not written:
        handler = _maybe_averaging
    return functools.partial(_one_at_a_time, handler) if is_foreach(op) else handler


def _read(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    return pass_on(op, *substitute(real, args, kwargs))


def _composite(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """These arrive whole in inference mode, where they may return views, and if nested tensors have a kernel."""
    return decompose(op, args, kwargs) if can_decompose(op, args) else _read(op, args, kwargs)


def _on_shards_or(otherwise: _Handler, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    result = ON_SHARDS[op](*args, **kwargs)
    return otherwise(op, args, kwargs) if result is NotImplemented else result


def _without_values(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    with no_torch_dispatch():
        return op(*args, **kwargs)


def _blank(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """`to_empty()` assigns this to the parameter. Its contents differ between ranks, but nobody has chosen them."""
    blank = _without_values(op, args, kwargs)
    if (weight := weight_of(args[0])) is not None and not blank.is_meta:
        with contextlib.suppress(RuntimeError):  # not every allocator's memory takes the mark
            make_copy_on_write(blank)
            blank._zcore_blank_for = id(weight)
    return blank


def _view(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    if not isinstance(base := args[0], PagedTensor):
        return _read(op, args, kwargs)
    with no_torch_dispatch():
        result = COMMON_VIEWS.get(id(op), op)(*args, **kwargs)
        return [_paged_as(base, each) for each in result] if isinstance(result, list) else _paged_as(base, result)


def _paged_as(base: PagedTensor, hollow: torch.Tensor) -> PagedTensor:
    view = as_subclass(PagedTensor, hollow)
    view._zcore_source, view._zcore_backing = base._zcore_source, base._zcore_backing
    return view


def _copy(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Inside a pass, a cast or clone stays paged. Outside, it is the user's to keep, so it is a plain tensor."""
    given, tensor = args[0], _as_working_values(args[0], kwargs.get("dtype"))
    source: Source = tensor._zcore_source
    backing, args = tensor._zcore_backing, [tensor, *args[1:]]
    stays = (kwargs.get("device") or source.device) == source.device and not kwargs.get("pin_memory")
    if not (stays and tensor.numel() <= source.numel and backing.in_pass()):
        return _read(op, args, kwargs)
    order = kwargs.get("memory_format") or torch.preserve_format
    if tensor is not given and order is torch.preserve_format and whole_store(tensor) is not None:
        copy: Copy = SharedCopy([source], functools.partial(backing.read, source), source.layout, source.dtype)
    elif _may_leave(source):
        copy = _recipe_for(tensor, kwargs.get("dtype"), order)
    else:
        return _read(op, args, kwargs)
    backing.read(copy)
    return paged(copy, backing)


def _may_leave(source: Source) -> bool:
    """Whether it may be let go before backward, so that a paged copy of it would save memory."""
    if isinstance(source, UnitStore):
        return source.unit.gathering is not Gathering.ALWAYS
    return not isinstance(source, Store)


def _recipe_for(tensor: PagedTensor, dtype: torch.dtype | None, order: torch.memory_format) -> Copy:
    with no_torch_dispatch():
        like = torch.empty_like(tensor, dtype=dtype, device="meta", memory_format=order)
    layout = Layout(like.shape, like.stride())
    origin = _view(torch.ops.aten.alias.default, [tensor], {})  # assigning to `tensor.data` will not affect it

    def make() -> torch.Tensor:
        values = real(origin)
        with unobserved():
            flat = torch.empty(values.numel(), dtype=like.dtype, device=values.device)
            layout.view(flat).copy_(values)
        return flat

    return Copy([tensor._zcore_source], make, layout, like.dtype)


def _as_working_values(tensor: Any, dtype: torch.dtype | None) -> Any:
    """A master's cast to the working dtype exists already, and is what the ranks gather."""
    master = tensor._zcore_source
    working = master.working() if isinstance(master, MasterStore) and tensor.dtype is master.dtype else None
    if working is None or working.dtype is not dtype:
        return tensor
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _view(torch.ops.aten.as_strided.default, [paged(working, tensor._zcore_backing), *geometry], {})


def _write(written: list[tuple[int, str]], op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    targets = tensors_in([args[index] if index < len(args) else kwargs.get(key) for index, key in written])
    return _write_to(targets, op, op, args, kwargs)


def _write_to(targets: list[torch.Tensor], op: Operator, run: Any, args: Arguments, kwargs: Keywords) -> Any:
    for target in targets:
        if isinstance(target, PagedTensor):
            return target._zcore_backing.write(targets, op, run, args, kwargs)
    args, kwargs = substitute(averages.reader_for_a_write(targets, op, args, kwargs), args, kwargs)
    return run(*args, **kwargs)


def _maybe_averaging(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    if not in_backward():
        averages.before_computing(op, args, kwargs)
    return _read(op, args, kwargs)


def _batch_norm(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    training = args[5]
    return _write_to(tensors_in(args[3:5]) if training else [], op, op, args, kwargs)


def _recurrent(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    buffer = recurrent.buffer_for_call(args)
    if buffer is None:
        return _read(op, args, kwargs)
    *results, _ = _read(op, [*args[:3], real(buffer), *args[4:]], kwargs)
    return *results, buffer  # autograd saves the last result for backward


def _flatten_recurrent(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    buffer = recurrent.packed(args[0], args[1:])
    return _read(op, args, kwargs) if buffer is None else buffer


def _collective(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        wait_for_collective(result)
        return result

    writes = operator_name(op).endswith("_")
    targets = tensors_in(args[:1]) if writes else []
    return _write_to(targets, op, run if any(isinstance(t, PagedTensor) for t in targets) else op, args, kwargs)


def _one_at_a_time(handler: _Handler, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run a foreach operator element by element, so that its lists are never all resident."""
    count = len(args[0])
    if any(isinstance(arg, torch.Tensor) and arg.dim() for arg in args):  # a tensor of scalars, one for each
        return handler(op, args, kwargs)

    def pick(value: Any, index: int) -> Any:
        return value[index : index + 1] if isinstance(value, list | tuple) and len(value) == count else value

    results = [
        handler(op, [pick(arg, index) for arg in args], {key: pick(value, index) for key, value in kwargs.items()})
        for index in range(count)
    ]
    return None if returns_nothing(op) else [tensor for result in results for tensor in result]


def _change_geometry(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    tensor, name = args[0], operator_name(op)
    if not isinstance(tensor, PagedTensor):
        return _read(op, args, kwargs)
    if op is torch.ops.aten.set_.source_Tensor:
        tensor.data = args[1]
    elif name in _CHANGE_GEOMETRY or isinstance(tensor, torch.nn.Parameter):
        shape = args[1].shape if name == "resize_as_" else args[1] if name == "resize_" else None
        if shape is None or list(shape) != list(tensor.shape):
            raise ZcoreError(f"{name}() cannot change a sharded tensor in place. Assign the new tensor to .data.")
    else:
        tensor._zcore_whole = False
        _without_values(op, args, kwargs)
    return tensor
