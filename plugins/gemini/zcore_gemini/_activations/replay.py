"""Computes a saved tensor again, by running the operators that made it. None of the model's own code runs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._activations.values import Held, Operand, Result, Step, WeightOperand, memory_of
from zcore_gemini._retry import random_state


@attrs.define(eq=False)
class Replay:
    """Other saved tensors that it computes on its way are put back too, since backward needs those next."""

    _device: torch.device
    _fetch: Callable[[Held], torch.Tensor]
    _put_back: Callable[[Held, torch.Tensor], None]
    _wanted: dict[Step, set[Result]] = attrs.Factory(dict)
    _uses: Counter[Result] = attrs.Factory(Counter)
    _passing: dict[Result, torch.Tensor] = attrs.Factory(dict)
    _alive: list[Held] = attrs.Factory(list)

    def compute(self, target: Result) -> torch.Tensor:
        self._plan(target)
        with torch.no_grad(), private.no_autocast():  # autocast's casts are among the steps
            for step in sorted(self._wanted, key=lambda step: step.number):
                self._run(step)
        return self._passing[target]

    def _plan(self, target: Result) -> None:
        missing = [target]
        while missing:
            result = missing.pop()
            step = result.step
            assert step is not None
            if step not in self._wanted:
                self._uses.update(step.reads)
                missing += [each for each in step.reads if not self._is_at_hand(each)]
            self._wanted.setdefault(step, set()).add(result)
        self._uses[target] += 1

    def _is_at_hand(self, result: Result) -> bool:
        held = result.held()
        if held is None or (held.memory is None and held.stashed is None and not held.is_given_up):
            return False
        self._alive.append(held)
        return True

    def _run(self, step: Step) -> None:
        memories = {result: self._read(result) for result in step.reads}
        args = [_rebuilt(each, memories) for each in step.args[step.in_place :]]
        kwargs = {key: _rebuilt(each, memories) for key, each in step.kwargs.items()}
        if step.in_place:
            args.insert(0, self._writable(step.args[0], memories))
        outputs = private.tensors_in(self._drawing_again(step, args, kwargs))
        for result in self._wanted[step]:
            memory = self._passing[result] = memory_of(outputs[result.index])
            if len(memory) != result.size:
                raise zcore.ZcoreError(f'{step.op} gave another size when it was run again. Use activations="keep".')
            if (held := result.held()) is not None and held.memory is None:
                self._put_back(held, memory)
        for result in step.reads:
            self._uses[result] -= 1
            if not self._uses[result]:
                self._passing.pop(result, None)

    def _read(self, result: Result) -> torch.Tensor:
        if result in self._passing:
            return self._passing[result]
        held = result.held()
        assert held is not None
        return self._fetch(held)

    def _writable(self, target: Operand, memories: dict[Result, torch.Tensor]) -> torch.Tensor:
        """What a step writes to, in memory that nothing else will read."""
        result = target.result
        if result not in memories:  # the step fills all of it
            return target.view.over(torch.empty(result.size, dtype=torch.uint8, device=self._device))
        is_spent = self._uses[result] == 1 and result.held() is None
        return target.view.over(memories[result] if is_spent else memories[result].clone())

    def _drawing_again(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if step.rewind is None:
            return step.op(*args, **kwargs)
        back_to_now = random_state(args, kwargs, self._device)
        try:
            step.rewind()
            return step.op(*args, **kwargs)
        finally:
            back_to_now()


def _rebuilt(argument: Any, memories: dict[Result, torch.Tensor]) -> Any:
    if isinstance(argument, Operand):
        return argument.view.over(memories[argument.result])
    if isinstance(argument, WeightOperand):
        if argument.original is not None and private.version_of(argument.original) != argument.version:
            raise RuntimeError(
                f"{private.CHANGED_IN_PLACE}: "
                f"a weight of shape {list(argument.values.shape)}, from which an activation is recomputed."
            )
        return argument.values
    return [_rebuilt(each, memories) for each in argument] if isinstance(argument, list) else argument
