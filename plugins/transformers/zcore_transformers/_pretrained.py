"""transformers' own loader does the renaming, fusing and tying. Here it is made to hold one tensor at a time."""

import contextlib
import contextvars
import functools
import importlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from safetensors import safe_open

from zcore import Engine, ZcoreError
from zcore_transformers import _private

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_CLASHING = ("device_map", "tp_plan", "distributed_config", "disable_mmap", "gguf_file")
_PIECE = 2**23  # elements

_streaming = contextvars.ContextVar("streaming", default=False)
is_streaming = _streaming.get


def from_pretrained(engine: Engine, model_class: Any, name: str | os.PathLike[str], *args: Any, **options: Any) -> Any:
    """`model_class.from_pretrained(name, ...)`, with each weight sharded as it is read. Every rank calls it."""
    if not isinstance(engine, Engine) or not hasattr(model_class, "from_pretrained"):
        raise ZcoreError(
            "from_pretrained takes the engine, a class such as AutoModelForCausalLM, and a name or folder."
        )
    if option := clash_in(options):
        raise ZcoreError(f"from_pretrained cannot honour {option}: the engine reads and places the weights.")
    with into_shards(engine):
        return model_class.from_pretrained(name, *args, **quantizing_on(engine.device, options))


def clash_in(options: Mapping[str, Any]) -> str | None:
    """An option that asks for the weights to be read or placed in another way."""
    return next((name for name in _CLASHING if options.get(name) is not None and options[name] is not False), None)


def quantizing_on(device: torch.device, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, such that a weight is quantized by the kernels of the GPU that will use it."""
    moves = options.get("quantization_config") is not None and device.type in ("cuda", "xpu")
    return {**options, "device_map": {"": device}} if moves else dict(options)


@contextlib.contextmanager
def into_shards(engine: Engine) -> Iterator[None]:
    """Stops what the loader has no argument for.

    Its threads would read all tensors ahead, its files would stay mapped, and it would set aside a whole quantized
    model's room on a GPU.
    """
    loader: Any = importlib.import_module("transformers.modeling_utils")  # which may be what is importing this module
    replacements = {"safe_open": _Unmapped, "caching_allocator_warmup": lambda *_, **__: None}
    _private.require("transformers", loader, *replacements)
    stock = {name: getattr(loader, name) for name in replacements}
    setting, token = os.environ.get(_NO_THREADS), _streaming.set(True)
    os.environ[_NO_THREADS] = "1"
    vars(loader).update(replacements)
    try:
        with engine.init():
            yield
    finally:
        _streaming.reset(token)
        vars(loader).update(stock)
        if setting is None:
            del os.environ[_NO_THREADS]
        else:
            os.environ[_NO_THREADS] = setting


class _Unmapped:
    """A file that is mapped only while one piece is copied out, since mapped pages count as the process's memory."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._open = functools.partial(safe_open, *args, **options)
        self._file: Any = self._open()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> "_Unmapped":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self, key)

    def get_tensor(self, key: str) -> torch.Tensor:
        shape = self._file.get_slice(key).get_shape()
        if math.prod(shape) <= _PIECE:
            with self._open() as file:
                return file.get_tensor(key).clone()
        rows, tensor = max(_PIECE // math.prod(shape[1:]), 1), None
        for start in range(0, shape[0], rows):
            with self._open() as file:
                piece = file.get_slice(key)[start : min(start + rows, shape[0])]
                tensor = piece.new_empty(shape) if tensor is None else tensor
                tensor[start : start + rows] = piece
        return cast(torch.Tensor, tensor)


class _Slice:
    """A tensor of such a file, whose values are read only when it is indexed."""

    def __init__(self, file: _Unmapped, key: str) -> None:
        self._file, self._key, self._slice = file, key, file._file.get_slice(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slice, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        tensor = self._file.get_tensor(self._key)
        return tensor if index is ... else tensor[index]
