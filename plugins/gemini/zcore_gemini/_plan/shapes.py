"""Tensors that have a layout and no values.

torch's fake tensors say what each operator returns. They are slow, and a model's layers are alike, so each question
is put to them once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._products import grouped_shape

_CPU = torch.device("cpu")


class Shape(torch.Tensor):
    """It claims to be on the CPU, so that torch chooses kernels for it as for a real tensor."""

    __torch_function__ = private.NO_TORCH_FUNCTION
    meta: torch.Tensor
    """Its storage has the size, and the lifetime, that the real one would have."""

    @staticmethod
    def of(meta: torch.Tensor) -> "Shape":
        tensor: Shape = private.wrapper(Shape, meta, _CPU)
        tensor.meta = meta
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(each, Shape) for each in types):
            return NotImplemented  # a deferred tensor is made first
        return run(op, args, kwargs or {})

    def tolist(self) -> Any:
        raise private.NEEDS_VALUES[0]("tolist")

    def data_ptr(self) -> int:
        """Native code would crash on a null address."""
        raise private.NEEDS_VALUES[0]("data_ptr")


class _Layout(NamedTuple):
    """All that an operator's result depends on, for a tensor with no values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Result(NamedTuple):
    """What an operator gave for such operands before, so that it need not run again."""

    layout: _Layout
    operand: int | None
    """The one whose memory it shares."""


def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, Shape) and op.is_view:
        views = first.meta if op in private.LAZY_VIEWS else op(first.meta, *args[1:], **kwargs)
        return Shape.of(views) if isinstance(views, torch.Tensor) else [Shape.of(view) for view in views]
    if isinstance(first, Shape) and torch.Tag.inplace_view in op.tags:
        private.restride(first, op(first.meta, *args[1:], **kwargs))
        return first
    if private.name_of(op) == "_grouped_mm":
        return Shape.of(torch.empty(grouped_shape(*args), dtype=args[0].dtype, device="meta"))
    operands: list[Any] = []
    answer = _ask(op, _described(args, operands), tuple(kwargs), _described(list(kwargs.values()), operands))
    return _made(answer, operands, in_place=bool(private.written_by(op, args, kwargs)))


def _made(result: Any, operands: list[torch.Tensor], in_place: bool) -> Any:
    if not isinstance(result, _Result):
        many = isinstance(result, list | tuple)
        return type(result)(_made(each, operands, in_place) for each in result) if many else result
    (shape, stride, dtype), source = result.layout, None if result.operand is None else operands[result.operand]
    if source is not None and in_place:
        return source
    if isinstance(source, Shape):
        return Shape.of(source.meta.as_strided(shape, stride))
    return Shape.of(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))


def _described(value: Any, operands: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        operands.append(value)
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple([_described(each, operands) for each in value])
    return _Constant(type(value), value)


class _Constant(NamedTuple):
    """1 and 1.0 are equal, and give results of different types."""

    kind: type
    value: Any


def _layout(tensor: torch.Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


@functools.cache
def _fake_mode() -> private.FakeTensorMode:
    return private.FakeTensorMode()


@functools.lru_cache(maxsize=1 << 14)
def _ask(op: Any, args: Any, keywords: tuple[str, ...], values: Any) -> Any:
    storages: list[torch.UntypedStorage] = []

    def fake(value: Any) -> Any:
        if not isinstance(value, _Layout):
            return value.value if isinstance(value, _Constant) else [fake(each) for each in value]
        tensor = torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=_CPU)
        storages.append(tensor.untyped_storage())
        return tensor

    def described(tensor: torch.Tensor) -> _Result:
        if tensor.layout != torch.strided:  # a sparse gradient, which the engine makes dense
            return _Result(_layout(torch.empty(tensor.shape, dtype=tensor.dtype)), None)
        storage = tensor.untyped_storage()
        return _Result(_layout(tensor), next((i for i, each in enumerate(storages) if each is storage), None))

    with _fake_mode():
        result = op(*fake(args), **dict(zip(keywords, fake(values), strict=True)))
        return private.tree_map_only(torch.Tensor, described, result)
