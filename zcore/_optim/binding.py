"""Takes over an optimizer's step and state, and leaves the object and its class as they were."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._checkpoint.tree import obstacle_to_saving
from zcore._errors import ZcoreError, is_interrupt
from zcore._optim.elementwise import ShardStep, shard_state
from zcore._optim.kinds import Update, declared_update, states_per_weight
from zcore._optim.per_tensor import Owners
from zcore._optim.saved_state import complete_state, load_state
from zcore._optim.scaler import NO_SCALER, ScalerReport, scaler_report
from zcore._optim.stand_ins import Member, PartialSteps
from zcore._runtime.gate import access, change, operation
from zcore._runtime.gradients import GRADIENT_ADVICE
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight
from zcore._runtime.weights import ensure_master
from zcore._tensors.paged import repoint

_Closure = Callable[[], Any]
_STATELESS_STEPS = 32  # after which an optimizer is taken to keep no state, since fp16 skips no more than that at first


def bind(runtime: Runtime, optimizer: torch.optim.Optimizer) -> "Binding":
    binding = vars(optimizer).get("_zcore_binding") or Binding(runtime, optimizer)
    if binding.runtime is not runtime:
        raise ZcoreError("This optimizer belongs to another engine. Make a new one.")
    return binding


class Binding:
    def __init__(self, runtime: Runtime, optimizer: torch.optim.Optimizer) -> None:
        self.runtime, self.optimizer, self.gate = runtime, optimizer, runtime.gate
        self._checked_for_saving = False
        private.ensure_hook_tables(optimizer)
        self.update = declared_update(optimizer) or Update.WHOLE
        if declared_update(optimizer) is None and runtime.party.rank == 0:
            warnings.warn(
                f"{type(optimizer).__name__} may look across tensors, so it runs whole on every rank: its state is "
                'not divided, and its step is slow. If it does not, set its zcore_update to "elementwise" or '
                '"per_tensor". Setting "whole" silences this.',
                stacklevel=4,
            )
        self._index, runtime.optimizers = runtime.optimizers, runtime.optimizers + 1
        self.name = f"optimizer {self._index}"
        self.owners = Owners(runtime, optimizer, self.name)
        self.stepping = self.shows_shards = False
        runtime.owned_state.add(optimizer)
        self._patch()

    def adopt_state(self) -> None:
        """Divide any state that is whole. Collective."""
        with self.runtime.together(f"the state of {self.name}", self._shape_facts(), "Build it alike on every rank."):
            self.divide(self.members())

    def step(self, *args: Any, **kwargs: Any) -> Any:
        closure, args = (args[0], args[1:]) if args and callable(args[0]) else (kwargs.pop("closure", None), args)
        if self.update is Update.WHOLE:
            return self._step_whole(closure, args, kwargs)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step_shards(closure, args, kwargs)
        return loss

    @operation("optimizer.step()")
    @change("optimizer.step()")
    def _step_shards(self, closure: _Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        runtime = self.runtime
        with (
            scaler_report(self.optimizer) as report,
            self._meeting(report) as members,
            runtime.shelf.updating("optimizer.step()"),
        ):
            steps = PartialSteps(self.optimizer, (None, *args) if closure and args else args, kwargs)
            if members and self.update is Update.ELEMENTWISE:
                step = ShardStep(runtime, steps, members)
                runtime.strategies.offload.update(step)
                step.finish()
            elif members:
                self.owners.divide(self.members())
                self.owners.step(steps, members)
            if len(runtime.tiers) > 2:  # a disk may fail on one rank alone
                runtime.party.agree(f"the update of {self.name}")
            for member in members or ():
                if (master := member.weight.data.master) is not None:
                    runtime.pager.forget(master)
            runtime.pager.refresh(member.weight.data for member in members or ())
        torch.autograd.graph.increment_version([member.weight.parameter for member in members or ()])
        self._warn_of_what_cannot_be_saved()

    @contextlib.contextmanager
    def _meeting(self, report: ScalerReport = NO_SCALER) -> Iterator[list[Member] | None]:
        """Agree on a step. Gives the parameters that have a gradient, or None if the step is to be skipped."""
        runtime, members = self.runtime, self.members(strict=True)
        weights = [member.weight for member in members]
        runtime.passes.take_the_lead(wanted=True)
        runtime.handed_out.check_all()
        for weight in weights:
            weight.data.cell.open()  # it may have been released
        runtime.gradients.settle()
        runtime.gradients.require_unspoiled(weights)
        self._warn_of_lost_updates([member for member in members if member.weight.grad is not None])
        for weight in weights:
            weight.data.keep_copies()
        runtime.pager.clear()
        subject, facts = f"the step of {self.name}", self._option_facts() | report.facts()
        if runtime.placer.watcher is not None:
            states = states_per_weight(self.optimizer)
            for member in members:
                member.weight.states = states.get(member.parameter, 0)
            runtime.placer.before_step(subject)
        if runtime.loss_scale.enabled and self._overflowed(subject, weights):
            yield None
        else:
            with runtime.together(subject, lambda: facts | runtime.gradients.facts(weights), GRADIENT_ADVICE):
                members = [member for member in members if member.weight.grad is not None and not report.overflowed]
                for member in members:
                    if report.scale != 1:
                        runtime.gradients.multiply(member.weight, 1 / report.scale)
                    ensure_master(member.weight)
                    member.weight.data.exact.unedited = None
                yield members
        runtime.passes.stepped(self._index)

    def _warn_of_lost_updates(self, members: Sequence[Member]) -> None:
        coarse = [member.weight for member in members if member.weight.exact_dtype.itemsize == 2]
        if coarse and self.runtime.party.rank == 0:
            dtype = coarse[0].exact_dtype
            self.runtime.warnings.once(
                "no master",
                f"{type(self.optimizer).__name__} steps {coarse[0].name} and {len(coarse) - 1} more weights in {dtype} "
                "with no fp32 master, so an update that is small beside its weight rounds to nothing. Launch with "
                f'precision="{"bf16" if dtype is torch.bfloat16 else "fp16"}", or load the model in fp32.',
            )

    def _overflowed(self, subject: str, weights: Sequence[Weight]) -> bool:
        party, scale = self.runtime.party, self.runtime.loss_scale
        self.runtime.passes.end()
        party.agree(subject)  # after it, no rank adds gradients
        flags = {w.name: self.runtime.gradients.take_finite(w) for w in weights if w.grad is not None}
        finite = torch.stack(list(flags.values())).tolist() if flags else []
        mine = [name for name, good in zip(flags, finite, strict=True) if not good][:1]
        culprits = [name for names in party.agree(subject, value=mine or None) or () for name in names or ()]
        if culprits:
            scale.skip(culprits[0], announce=party.rank == 0)
        else:
            scale.grow()
        return bool(culprits)

    def _step_whole(self, closure: _Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer, runtime = self.optimizer, self.runtime
        if closure is not None and runtime.loss_scale.enabled:
            raise ZcoreError(
                f'{type(optimizer).__name__} with a closure cannot skip an overflow. Use precision="bf16".'
            )
        if (stepping := self._begin_whole_step()) is None:
            return None
        losses: dict[int, tuple[Any, Any]] = {}
        weights = [each.weight for each in self.members() if each.weight.data.master and not each.weight.shows_master]

        def with_working_weights() -> Any:
            assert closure is not None
            self._show(weights, masters=False)
            try:
                return self.averaging(closure, losses)()
            finally:
                self._show(weights, masters=True)

        outer = self.gate.unfinished_step  # a wrapper's step calls that of the optimizer inside it
        try:
            self.gate.unfinished_step = "optimizer.step()"
            self._show(weights, masters=True)
            leading = () if closure is None else (with_working_weights,)
            result = private.bare_step(optimizer)(optimizer, *leading, *args, **kwargs)
            self._show(weights, masters=False)
            self.gate.unfinished_step = outer
        except BaseException as error:  # it repeats both, in case an interrupt has cut them short
            self._show(weights, masters=False)
            self.gate.unfinished_step = outer
            if closure is None and is_interrupt(error):  # in a closure it is most likely in a pass, which is survived
                with runtime.party.irreversible("optimizer.step()"):
                    raise
            raise
        self._warn_of_what_cannot_be_saved()
        torch.autograd.graph.increment_version([member.weight.parameter for member in stepping])
        return losses.get(id(result), (None, result))[1]

    @operation("optimizer.step()")
    @change("optimizer.step()")
    def _begin_whole_step(self) -> list[Member] | None:
        with self._meeting() as stepping:
            for member in self.members():
                if member.weight.parameter.requires_grad:
                    ensure_master(member.weight)
        return stepping

    @access("optimizer.step()")
    def _show(self, weights: Sequence[Weight], masters: bool) -> None:
        """Make the parameters their fp32 masters, or their working copies again."""
        for weight in weights:
            parameter: Any = weight.parameter
            repoint(parameter, weight.data.exact if masters else weight.data)

    def _warn_of_what_cannot_be_saved(self) -> None:
        """After the first step that leaves any state, and not at the first checkpoint, hours in."""
        if not self._checked_for_saving:
            self._checked_for_saving = bool(self.optimizer.state) or self.runtime.passes.steps > _STATELESS_STEPS
            if obstacle := obstacle_to_saving(self.optimizer):
                self.runtime.warnings.once((self.name, "saving"), f"engine.save will refuse this optimizer: {obstacle}")

    def averaging(self, closure: _Closure, losses: dict[int, tuple[Any, Any]]) -> _Closure:
        """A line search must see the loss that belongs to the mean gradient, or the ranks would part ways."""
        runtime = self.runtime

        def averaged() -> Any:
            loss = closure()
            if not isinstance(loss, torch.Tensor | float):
                return loss
            runtime.gradients.settle()
            mean = torch.as_tensor(loss).detach().to(runtime.device, copy=True)
            with runtime.together(f"the closure of {self.name}"):
                dist.all_reduce(mean, group=runtime.groups.of(range(runtime.party.size)))
            mean = mean / runtime.party.size
            losses[id(mean)] = mean, loss
            return mean

        return averaged

    def members(self, strict: bool = False) -> list[Member]:
        members = []
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                weight = getattr(parameter, "_zcore_weight", None)
                if weight is not None and weight.data.runtime is self.runtime:
                    members.append(Member(parameter, group, weight))
                elif strict and parameter.grad is not None:
                    raise ZcoreError(
                        f"{type(self.optimizer).__name__} has a parameter of shape {list(parameter.shape)} that this "
                        "engine has not prepared, so its gradient is not averaged over the ranks. Put it in a module, "
                        "such as nn.ParameterList, and pass that to engine.prepare."
                    )
        return members

    def divide(self, members: Sequence[Member]) -> None:
        state, device = self.optimizer.state, self.runtime.device
        if self.update is Update.PER_TENSOR:
            self.owners.divide(members)
        for member in members:
            own = state.get(member.parameter, {})
            if self.update is Update.ELEMENTWISE:
                shard_state(self.runtime, member.weight, own)
            elif self.update is Update.WHOLE:
                own.update(private.tree_map_only(torch.Tensor, lambda t: t.to(device) if t.dim() else t, own))

    def _shape_facts(self) -> dict[str, Any]:
        members, state = self.members(), self.optimizer.state
        facts = {"its class": type(self.optimizer).__name__}
        if self.update is Update.ELEMENTWISE:
            facts |= {f"the state of {m.weight.name}": str(list(state.get(m.parameter, ()))) for m in members}
        indices = tuple(member.weight.index for member in members)
        return facts | {"its parameters": f"{len(indices)}, set {hash(indices) & 0xFFFFFFFF:x}"}

    def _option_facts(self) -> dict[str, Any]:
        return {
            f"{key} of group {index}": repr(numbers)
            for index, group in enumerate(self.optimizer.param_groups)
            for key, value in group.items()
            if key != "params" and (numbers := _numbers(value)) is not None
        }

    def _patch(self) -> None:
        optimizer = self.optimizer
        hooked = private.with_step_hooks(self.step)

        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            before, self.stepping = self.stepping, True
            try:
                return hooked(optimizer, *args, **kwargs)
            finally:
                self.stepping = before

        earlier = vars(optimizer).get("step")
        if hasattr(earlier, private.SCHEDULER_MARK):
            setattr(step, private.SCHEDULER_MARK, True)
        if earlier is None or hasattr(earlier, private.SCHEDULER_MARK):  # any other wrapper reaches _intercept
            vars(optimizer)["step"] = types.MethodType(torch.compiler.disable(step), optimizer)
        vars(optimizer).update(_zcore_binding=self, load_state_dict=functools.partial(load_state, self))
        optimizer.register_state_dict_post_hook(functools.partial(complete_state, self), prepend=True)


def _numbers(option: object) -> object:
    """An option as numbers that ranks can compare, if that takes no wait for the device."""
    if isinstance(option, torch.Tensor):
        return option.item() if option.is_cpu and option.numel() == 1 else None
    if isinstance(option, tuple | list):
        return list(map(_numbers, option))
    return option if isinstance(option, int | float) else None
