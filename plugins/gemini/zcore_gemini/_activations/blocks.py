"""Finds a model's blocks: the modules that are recomputed one at a time. Each is more than one layer."""

from collections.abc import Iterator

import torch

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    return list(_in_lists(model)) or list(filter(_can_be_called, _in_attributes(model)))


def _in_attributes(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost that have another beside them, as the stages of a U-Net do."""
    parts = list(filter(_has_children, module.children()))
    return _in_attributes(parts[0]) if len(parts) == 1 else parts


def _in_lists(module: torch.nn.Module, in_a_stage: bool = False) -> Iterator[torch.nn.Module]:
    """The outermost members of a list, or of the stages in it."""
    for child in module.children():
        is_a_member = (in_a_stage or isinstance(module, _LISTS)) and _has_children(child)
        if is_a_member and not _is_a_list_of_blocks(child) and not _is_a_stage(child):
            yield child
        else:
            yield from _in_lists(child, in_a_stage=is_a_member)


def _has_children(module: torch.nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_a_list_of_blocks(module: torch.nn.Module) -> bool:
    """A Sequential may be one block, or a stage of many as in a ResNet. Other lists cannot be called."""
    if isinstance(module, torch.nn.Sequential):
        return all(map(_has_children, module))
    return not _can_be_called(module)


def _can_be_called(module: torch.nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not torch.nn.Module.forward


def _is_a_stage(module: torch.nn.Module) -> bool:
    """As a Swin transformer has them: a stack of blocks, and beside it only smaller parts such as a downsampling."""
    others = [child for child in module.children() if not _is_a_list_of_blocks(child)]
    most = max([1, *map(_matrices_in, others)])
    return any(min(map(_matrices_in, stack.children())) > most for stack in filter(_is_a_stack, module.children()))


def _is_a_stack(module: torch.nn.Module) -> bool:
    """Several blocks of one class. Unlike experts or heads, each has a norm."""
    members = list(module.children()) if _is_a_list_of_blocks(module) else []
    if len(members) < 2 or len(set(map(type, members))) > 1:
        return False
    return all(any("Norm" in type(layer).__name__ for layer in member.modules()) for member in members)


def _matrices_in(module: torch.nn.Module) -> int:
    return sum(parameter.dim() > 1 for parameter in module.parameters())
