"""Runs operators on paged tensors. How to treat each operator is worked out once."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError, is_interrupt
from zcore._runtime.gate import close_open_blocks
from zcore._tensors import recurrent
from zcore._tensors.layout import Layout
from zcore._tensors.paged import PagedTensor, paged, real, whole_store
from zcore._tensors.store import Copy, SharedCopy, Store
from zcore._torch_private import Operator

Arguments = Sequence[Any]
Keywords = dict[str, Any]
_Handler = Callable[[Operator, Arguments, Keywords], Any]

_NEED_NO_VALUES = {
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    "is_same_size",
    "is_pinned",
    "is_set_to",
}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_CHANGE_GEOMETRY = {"resize_", "resize_as_", "set_"}
_UPDATE_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}  # their schemas omit the write

_AVERAGE_IN_PLACE = ("add_", "lerp_")
_SMALL_SHARE = 0.1  # a weight times less than this may well be a term of a moving average

_NESTED = (list, tuple)

_handlers: dict[Operator, _Handler] = {}


def run_operator(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    handler = _handlers.get(op)
    if handler is None:
        handler = _handlers[op] = _choose_handler(op)
    try:
        return handler(op, args, kwargs)
    except RuntimeError as error:
        _explain_bytes_of_a_weight(error, op, [*args, *kwargs.values()])
        raise
    except BaseException as error:
        if is_interrupt(error):
            close_open_blocks(error)
        raise


PagedTensor._run_operator = staticmethod(run_operator)


def substitute(function: Callable[[Any], Any], args: Arguments, kwargs: Keywords, cls: type = PagedTensor) -> Any:
    """Apply a function to the tensors among an operator's arguments."""
    keywords = dict(zip(kwargs, _each(function, kwargs.values(), cls), strict=True)) if kwargs else kwargs
    return _each(function, args, cls), keywords


def _each(function: Callable[[Any], Any], values: Any, cls: type) -> list[Any]:
    # Not a closure: one that calls itself is a cycle, which would keep whole tensors alive until a collection.
    return [
        function(v) if isinstance(v, cls) else _each(function, v, cls) if isinstance(v, _NESTED) else v for v in values
    ]


def tensors_in(values: Arguments) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    substitute(found.append, values, {}, torch.Tensor)
    return found


def is_blank_for(tensor: torch.Tensor, weight: object) -> bool:
    """Whether a tensor came from `empty_like` of this weight's parameter, and has not been touched since."""
    return getattr(tensor, "_zcore_blank_for", None) == id(weight) and private.is_copy_on_write(tensor)


def _explain_bytes_of_a_weight(error: RuntimeError, op: Operator, operands: Arguments) -> None:
    """An optimizer's state takes the dtype that its weights have during the step, which is that of their masters."""
    for tensor in tensors_in(operands) if "must match the size" in str(error) else ():
        store = getattr(tensor, "_zcore_source", None)
        if isinstance(store, Store) and store.master is not None and not tensor.is_floating_point():
            raise ZcoreError(
                f"{op} pairs the bytes of {store.name}, which is {store.dtype}, with those of another tensor: {error}. "
                'Optimizer state is fp32, like the master. Use precision="bf16-mixed", under which parameters are too.'
            ) from error


def _choose_handler(op: Operator) -> _Handler:
    if not isinstance(op, Operator):
        return _read
    name = private.operator_name(op)
    written = [(index, key) for index, (key, is_written) in enumerate(private.arguments(op)) if is_written]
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
    if private.is_composite(op):
        return private.decompose  # these arrive whole only in inference mode, and may return views
    if op.is_view or name in _UNDECLARED_VIEWS:
        return _view
    if name in ("clone", "_to_copy"):
        return _copy
    if name in _UPDATE_STATISTICS:
        return _batch_norm
    if name == "_cudnn_rnn":
        return _recurrent
    if name == "_cudnn_rnn_flatten_weight":
        return _flatten_recurrent
    handler = functools.partial(_write, written) if written else _read
    if name.removeprefix("_foreach_") in ("lerp", "mul", "sub") and not written:
        handler = _maybe_averaging
    return functools.partial(_one_at_a_time, handler) if name.startswith("_foreach_") else handler


def _read(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    args, kwargs = substitute(real, args, kwargs)
    return op(*args, **kwargs)


def _without_values(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    with private.no_torch_dispatch():
        return op(*args, **kwargs)


def _blank(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """`to_empty()` assigns this to the parameter. Its contents differ between ranks, but nobody has chosen them."""
    blank = _without_values(op, args, kwargs)
    if (weight := getattr(args[0], "_zcore_weight", None)) is not None and not blank.is_meta:
        with contextlib.suppress(RuntimeError):  # not every allocator's memory takes the mark
            private.make_copy_on_write(blank)
            blank._zcore_blank_for = id(weight)
    return blank


def _view(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    if not isinstance(args[0], PagedTensor):
        return _read(op, args, kwargs)
    with private.no_torch_dispatch():
        result = op(*args, **kwargs)
        many = isinstance(result, list)
        views = [private.as_subclass(PagedTensor, view) for view in (result if many else (result,))]
    for view in views:
        view._zcore_source = args[0]._zcore_source
    return views if many else views[0]


def _copy(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    given, tensor = args[0], _as_working_values(args[0], kwargs.get("dtype"))
    args = [tensor, *args[1:]]
    source = tensor._zcore_source
    stays = (kwargs.get("device") or source.device) == source.device and not kwargs.get("pin_memory")
    if not (stays and tensor.numel() <= source.numel):
        return _read(op, args, kwargs)
    order = kwargs.get("memory_format") or torch.preserve_format
    is_free = tensor is not given and order is torch.preserve_format and whole_store(tensor) is source
    if not source.runtime.pager.copies_stay_paged(source, is_free):
        return _read(op, args, kwargs)
    if is_free:
        return paged(SharedCopy(source))
    with private.no_torch_dispatch():
        like = torch.empty_like(tensor, dtype=kwargs.get("dtype"), device="meta", memory_format=order)
    layout, dtype = Layout(like.shape, like.stride()), like.dtype
    origin = _view(torch.ops.aten.alias.default, args[:1], {})  # assigning to `tensor.data` will not affect it

    def make() -> torch.Tensor:
        values = real(origin)
        with private.unobserved():
            flat = torch.empty(values.numel(), dtype=dtype, device=values.device)
            layout.view(flat).copy_(values)
        return flat

    copy = Copy([source], make, layout, dtype)
    copy.read()
    return paged(copy)


def _as_working_values(tensor: Any, dtype: torch.dtype | None) -> Any:
    """A master's cast to the working dtype exists already, and is what the ranks gather."""
    master = tensor._zcore_source
    working = master.working() if isinstance(master, Store) and tensor.dtype is master.dtype else None
    if working is None or working.dtype is not dtype:
        return tensor
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _view(torch.ops.aten.as_strided.default, [paged(working), *geometry], {})


def _write(written: list[tuple[int, str]], op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    targets = tensors_in([args[index] if index < len(args) else kwargs.get(key) for index, key in written])
    return _write_to(targets, op, op, args, kwargs)


def _write_to(targets: list[torch.Tensor], op: Operator, run: Any, args: Arguments, kwargs: Keywords) -> Any:
    for target in targets:
        if isinstance(target, PagedTensor):
            return target._zcore_source.runtime.writer.write(targets, op, run, args, kwargs)
    if len(targets) == 1 and targets[0].dtype.itemsize == 2 and private.operator_name(op).endswith(_AVERAGE_IN_PLACE):
        _warn_of_a_stalling_average(args, kwargs)
    in_fp32 = op.namespace == "aten" and len(targets) == 1 and targets[0].dtype == torch.float32
    args, kwargs = substitute(_real_master if in_fp32 else real, args, kwargs)
    return run(*args, **kwargs)


def _maybe_averaging(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """For `average.lerp(weight, share)`, `share * weight` and `average - weight`."""
    name = private.operator_name(op)
    if name.endswith("sub"):
        is_likely = any(type(tensor) is torch.Tensor and tensor.itemsize == 2 for tensor in tensors_in(args))
    else:
        is_likely = name.endswith("lerp") or (isinstance(args[1], float) and 0 < args[1] <= _SMALL_SHARE)
    if is_likely:
        _warn_of_a_stalling_average(args, kwargs)
    return _read(op, args, kwargs)


def _warn_of_a_stalling_average(args: Arguments, kwargs: Keywords) -> None:
    """Between passes, a share of a trained low-precision weight is going into a tensor of the same precision."""
    for store in filter(None, map(whole_store, tensors_in([*args, *kwargs.values()]))):
        if store.master is not None and not store.runtime.passes.running():
            store.runtime.warnings.once(
                "a stalling average",
                f"{store.name} is being blended in {store.dtype}. If this is a moving average, its small "
                "updates will round to nothing. Keep it in fp32, as p.detach().float() or a copy.deepcopy of the "
                'model, and update it in place: it then follows the fp32 master. Or use precision="bf16-mixed".',
            )


def _real_master(tensor: PagedTensor) -> torch.Tensor:
    """An fp32 tensor that follows a low-precision weight, as a moving average does, follows its master."""
    store = whole_store(tensor)
    if store is None or store.runtime.passes.running() or store.dtype.itemsize > 2 or not tensor.is_floating_point():
        return real(tensor)
    return store.layout.view(store.exact.read()).float()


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
        private.wait_for(result)
        return result

    writes = private.operator_name(op).endswith("_")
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
    return None if private.returns_nothing(op) else [tensor for result in results for tensor in result]


def _change_geometry(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    tensor, name = args[0], private.operator_name(op)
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
