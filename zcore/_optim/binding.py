"""Takes over an optimizer's step and state, and leaves the object and its class as they were."""

import contextlib
import copy
import functools
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._model.state_dict import HostCopies
from zcore._optim.elementwise import ShardStep, shard_state
from zcore._optim.kinds import Update, declared_update
from zcore._optim.per_tensor import Owners
from zcore._optim.stand_ins import Member, PartialSteps, StandIn, standing_in
from zcore._runtime.gradients import GRADIENT_ADVICE
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight
from zcore._runtime.weights import ensure_master
from zcore._tensors.layout import checksum
from zcore._tensors.paged import PagedTensor, paged, plain, repoint

_Closure = Callable[[], Any]


def bind(runtime: Runtime, optimizer: torch.optim.Optimizer) -> "Binding":
    binding = vars(optimizer).get("_zcore_binding") or Binding(runtime, optimizer)
    if binding.runtime is not runtime:
        raise ZcoreError("This optimizer belongs to another engine. Make a new one.")
    return binding


class Binding:
    def __init__(self, runtime: Runtime, optimizer: torch.optim.Optimizer) -> None:
        self.runtime, self._optimizer = runtime, optimizer
        self.update = declared_update(optimizer) or Update.WHOLE
        if declared_update(optimizer) is None and runtime.party.rank == 0:
            warnings.warn(
                f"{type(optimizer).__name__} may look across tensors, so it runs whole on every rank: its state is "
                'not divided, and its step is slow. If it does not, set its zcore_update to "elementwise" or '
                '"per_tensor". Setting "whole" silences this.',
                stacklevel=4,
            )
        self._index, runtime.optimizers = runtime.optimizers, runtime.optimizers + 1
        self._name = f"optimizer {self._index}"
        self._owners = Owners(runtime, optimizer, self._name)
        self._masters: dict[Weight, PagedTensor] = {}
        self.stepping = False
        runtime.owned_state.add(optimizer)
        self._patch()

    def divide_state(self) -> None:
        """Divide any state that is whole. Collective."""
        with self.runtime.together(f"the state of {self._name}", self._shape_facts(), "Build it alike on every rank."):
            self._divide(self._members())

    def step(self, closure: _Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.update is Update.WHOLE:
            return self._step_whole(closure, args, kwargs)
        with torch.enable_grad():
            loss = None if closure is None else closure()
        runtime = self.runtime
        with self._meeting() as members:
            steps = PartialSteps(self._optimizer, (None, *args) if args else (), kwargs)
            if members and self.update is Update.ELEMENTWISE:
                step = ShardStep(runtime, steps, members)
                runtime.strategies.offload.update(step)
                step.finish()
            elif members:
                self._owners.divide(self._members())
                self._owners.step(steps, members)
            for member in members or ():
                runtime.pager.forget(member.weight.data.exact)
            runtime.pager.refresh(member.weight.data for member in members or ())
        torch.autograd.graph.increment_version([member.weight.parameter for member in members or ()])
        return loss

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[list[Member] | None]:
        """Agree on a step. Gives the parameters that have a gradient, or None if the step is to be skipped."""
        runtime, members = self.runtime, self._members(strict=True)
        weights = [member.weight for member in members]
        runtime.gradients.settle()
        for weight in weights:
            weight.data.keep_copies()
        runtime.pager.clear()
        subject, facts = f"the step of {self._name}", self._option_facts()
        if runtime.loss_scale.enabled and self._overflowed(subject, weights):
            yield None
            return
        with runtime.together(subject, lambda: facts | runtime.gradients.facts(weights), GRADIENT_ADVICE):
            members = [member for member in members if member.weight.grad is not None]
            for member in members:
                ensure_master(member.weight)
            yield members
        runtime.passes.stepped(self._index)

    def _overflowed(self, subject: str, weights: Sequence[Weight]) -> bool:
        party, scale = self.runtime.party, self.runtime.loss_scale
        self.runtime.passes.end()
        party.agree(subject)  # after it, no rank adds gradients
        flags = {weight.name: weight.finite for weight in weights if weight.finite is not None}
        finite = torch.stack(list(flags.values())).tolist() if flags else []
        mine = [name for name, good in zip(flags, finite, strict=True) if not good][:1]
        culprits = [name for names in party.agree(subject, value=mine) for name in names]
        if culprits:
            scale.skip(culprits[0], announce=party.rank == 0)
        else:
            scale.grow()
        return bool(culprits)

    def _step_whole(self, closure: _Closure | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer, runtime = self._optimizer, self.runtime
        if closure is not None and runtime.loss_scale.enabled:
            raise ZcoreError(f'{type(optimizer).__name__} with a closure cannot skip an overflow. Use precision="bf16".')
        with self._meeting() as stepping:
            members = self._members()
            for member in members:
                if member.weight.parameter.requires_grad:
                    ensure_master(member.weight)
        if stepping is None:
            return None
        losses: dict[int, tuple[Any, Any]] = {}
        if closure is not None:
            args = (self.averaging(closure, losses), *args)
        stand_ins = [StandIn(self._master(m.weight), m.options, optimizer.state.get(m.parameter, {})) for m in members]
        with standing_in(optimizer, stand_ins):
            result = private.bare_step(optimizer)(optimizer, *args, **kwargs)
        for member, done in zip(members, stand_ins, strict=True):
            if done.state:
                optimizer.state[member.parameter] = done.state
        torch.autograd.graph.increment_version([member.weight.parameter for member in stepping])
        return losses.get(id(result), (None, result))[1]

    def averaging(self, closure: _Closure, losses: dict[int, tuple[Any, Any]]) -> _Closure:
        """A line search must see the loss that belongs to the mean gradient, or the ranks would part ways."""
        runtime = self.runtime

        def averaged() -> Any:
            loss = closure()
            if not isinstance(loss, torch.Tensor | float):
                return loss
            runtime.gradients.settle()
            mean = torch.as_tensor(loss).detach().to(runtime.device, copy=True)
            with runtime.together(f"the closure of {self._name}"):
                dist.all_reduce(mean, group=runtime.groups.of(range(runtime.party.size)))
            mean = mean / runtime.party.size
            losses[id(mean)] = mean, loss
            return mean

        return averaged

    def _master(self, weight: Weight) -> torch.Tensor:
        master = weight.data.master
        if master is None:
            return weight.parameter
        if weight not in self._masters:
            self._masters[weight] = paged(master).requires_grad_()
            vars(self._masters[weight]).update(vars(weight.parameter), _zcore_source=master)
        if self._masters[weight]._zcore_source is not master:
            repoint(self._masters[weight], master)
        return self._masters[weight]

    def _members(self, strict: bool = False) -> list[Member]:
        members = []
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                weight = getattr(parameter, "_zcore_weight", None)
                if weight is not None and weight.data.runtime is self.runtime:
                    members.append(Member(parameter, group, weight))
                elif strict and parameter.grad is not None:
                    raise ZcoreError(
                        f"{type(self._optimizer).__name__} has a parameter of shape {list(parameter.shape)} that this "
                        "engine has not prepared, so its gradient is not averaged over the ranks. Put it in a module, "
                        "such as nn.ParameterList, and pass that to engine.prepare."
                    )
        return members

    def _divide(self, members: Sequence[Member]) -> None:
        state, device = self._optimizer.state, self.runtime.device
        if self.update is Update.PER_TENSOR:
            self._owners.divide(members)
        for member in members:
            own = state.get(member.parameter, {})
            if self.update is Update.ELEMENTWISE:
                shard_state(self.runtime, member.weight, own)
            elif self.update is Update.WHOLE:
                own.update(private.tree_map_only(torch.Tensor, lambda t: t.to(device) if t.dim() else t, own))

    def _shape_facts(self) -> dict[str, Any]:
        members, state = self._members(), self._optimizer.state
        facts = {"its class": type(self._optimizer).__name__}
        if self.update is Update.ELEMENTWISE:
            facts |= {f"the state of {m.weight.name}": str(list(state.get(m.parameter, ()))) for m in members}
        indices = tuple(member.weight.index for member in members)
        return facts | {"its parameters": f"{len(indices)}, set {hash(indices) & 0xFFFFFFFF:x}"}

    def _option_facts(self) -> dict[str, Any]:
        return {
            f"{key} of group {index}": repr(value)
            for index, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if isinstance(value, int | float)
        }

    def _patch(self) -> None:
        optimizer = self._optimizer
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
        vars(optimizer).update(_zcore_binding=self, load_state_dict=self._load_state_dict)
        optimizer.register_state_dict_post_hook(self._convert_state_dict, prepend=True)


    def _convert_state_dict(self, optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
        if self.update is Update.PER_TENSOR:
            numbers = (number for group in packed["param_groups"] for number in group["params"])
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for number, parameter in zip(numbers, parameters, strict=True):
                weight = getattr(parameter, "_zcore_weight", None)
                if weight is not None and (state := self._owners.state_elsewhere(weight)):
                    packed["state"][number] = state
        to_host = HostCopies(private.tree_leaves(packed["state"]))
        # A snapshot: counters would otherwise go on with training while the copied moments do not.
        packed["state"] = private.tree_map_only(
            torch.Tensor, lambda t: to_host(t) if t.dim() else to_host(t).clone(), dict(packed["state"])
        )

    def _load_state_dict(self, packed: dict[str, Any]) -> None:
        """torch would cast the state to each parameter's dtype and device, so it is shown small fp32 host ones."""
        runtime, optimizer = self.runtime, self._optimizer
        with runtime.party.all_or_none(f"load_state_dict of {self._name}"):
            loader = _shadow(optimizer)
            originals = {}
            for group, copied in zip(optimizer.param_groups, loader.param_groups, strict=True):
                for parameter in group["params"]:
                    weight = getattr(parameter, "_zcore_weight", None)
                    blank = parameter if weight is None else torch.empty(0, dtype=weight.exact_dtype, device="cpu")
                    copied["params"].append(blank)
                    originals[blank] = parameter
            type(optimizer).load_state_dict(loader, packed)
            state = {originals.get(key, key): value for key, value in loader.state.items()}
            self._check_shapes(state)
        shared = all(len(m.weight.unit.holders.mesh.rows) * len(m.weight.unit.holders.row) == runtime.party.size
                     for m in self._members())  # fmt: skip
        tensors = [leaf for leaf in private.tree_leaves(packed["state"]) if isinstance(leaf, torch.Tensor)]
        facts = {"the state's checksum": sum(checksum(plain(t).to_dense()) for t in tensors) if shared else len(tensors)}
        with runtime.together(f"load_state_dict of {self._name}", facts, "Load the same state on every rank."):
            for group, loaded in zip(optimizer.param_groups, loader.param_groups, strict=True):
                loaded["params"] = group["params"]
            optimizer.param_groups = loader.param_groups
            optimizer.state = defaultdict(dict, state)
            self._divide(self._members())
            for own in optimizer.state.values():  # what is not sharded must not stay an alias of the caller's
                if isinstance(own, dict):
                    own.update({k: v.clone() for k, v in own.items() if type(v) is torch.Tensor})

    def _check_shapes(self, state: dict[Any, Any]) -> None:
        for member in self._members() if self.update is Update.ELEMENTWISE else ():
            for key, value in state.get(member.parameter, {}).items():
                if isinstance(value, torch.Tensor) and value.dim() and value.shape != member.parameter.shape:
                    raise ZcoreError(
                        f'The saved "{key}" of {member.weight.name} has shape {list(value.shape)}, but the parameter '
                        f"has {list(member.parameter.shape)}. Load the state of the same model."
                    )


def _shadow(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """An optimizer like this one, with no parameters."""
    shadow = object.__new__(type(optimizer))
    vars(shadow).update({k: v for k, v in vars(optimizer).items() if k not in ("step", "load_state_dict")})
    shadow.param_groups = [copy.copy(group) | {"params": []} for group in optimizer.param_groups]
    shadow.state = defaultdict(dict)
    return shadow


@functools.cache
def watch_all_optimizers() -> None:
    private.register_step_pre_hook(_intercept)


@torch.compiler.disable
def _intercept(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Catch a step that does not go through a binding: that of an optimizer that was made after prepare, say."""
    binding = vars(optimizer).get("_zcore_binding")
    if binding is None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        weight = next(filter(None, (getattr(parameter, "_zcore_weight", None) for parameter in parameters)), None)
        if weight is None:
            return None
        binding = bind(weight.data.runtime, optimizer)
    if binding.stepping or binding._optimizer is not optimizer:
        return None
    whole = binding.update is Update.WHOLE
    if (whole and binding.runtime.settings.precision != "fp32") or (not whole and private.has_step_pre_hooks(optimizer)):
        raise ZcoreError(f"Pass {type(optimizer).__name__} to engine.prepare(model, optimizer) before its first step.")
    kwargs = dict(kwargs)
    closure = args[1] if len(args) > 1 else kwargs.pop("closure", None)
    if whole:
        binding._members(strict=True)
        return None if closure is None else ((optimizer, binding.averaging(closure, {}), *args[2:]), kwargs)
    binding.stepping = True
    try:
        loss = binding.step(closure, *args[2:], **kwargs)
    finally:
        binding.stepping = False
    # The call that was caught cannot be cancelled, so it is left with nothing to do.
    return (_shadow(optimizer), *([] if closure is None else [lambda: loss])), kwargs
