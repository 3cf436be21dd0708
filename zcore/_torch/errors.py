"""Errors that torch tells apart only by their text. Nothing else in zcore reads an error's words."""

import re

import torch.distributed as dist


def is_transport_error(error: BaseException) -> bool:
    """Whether a collective has failed or timed out. gloo raises a plain RuntimeError, which names its source file."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())


def is_about_sizes(error: RuntimeError) -> bool:
    """Whether an operator's tensors do not broadcast."""
    return "must match the size" in str(error)


def is_about_dtypes(error: RuntimeError) -> bool:
    """Whether an operator needs its tensors to have one dtype."""
    return re.search("dtype|scalar type|same type|type .* should be the same", str(error)) is not None
