"""Counts the memory that tensors hold."""

import gc

import torch


def live_bytes(device: str = "cpu") -> int:
    """The bytes of all tensors on a type of device that Python can reach, with shared memory counted once."""
    gc.collect()
    sizes: dict[int, int] = {}
    for value in gc.get_objects():
        # A subclass with its own dispatch, such as a sharded parameter, owns no memory itself.
        is_plain = issubclass(type(value), torch.Tensor) and type(value).__torch_dispatch__ is _PLAIN
        if is_plain and value.device.type == device and value.layout == torch.strided:
            storage = value.untyped_storage()
            try:
                sizes[storage.data_ptr()] = max(sizes.get(storage.data_ptr(), 0), storage.nbytes())
            except RuntimeError:  # it has no memory now
                continue
    total = end = 0
    for start in sorted(filter(None, sizes)):
        total, end = total + max(start + sizes[start] - max(start, end), 0), max(end, start + sizes[start])
    return total


_PLAIN = torch.Tensor.__torch_dispatch__
