"""Ordinary models and loops that break sharded trainers."""

from zcore_zoo._case import Case
from zcore_zoo._cases import autograd, experts, layers, loops, optimizers, routes, tensors, utilities
from zcore_zoo._cases.stack import Stack
from zcore_zoo._registry import ModelZoo


def register(zoo: ModelZoo) -> None:
    zoo.register_case(Stack)
    for module in (routes, layers, loops, optimizers, tensors, autograd, utilities, experts):
        for name, case in vars(module).items():
            is_own = isinstance(case, type) and case.__module__ == module.__name__ and not name.startswith("_")
            if is_own and issubclass(case, Case):
                zoo.register_case(case)
