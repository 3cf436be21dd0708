"""CPUAdam and HybridAdam: torch optimizers that step their host parameters on the native kernel."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam
from torch.optim.optimizer import ParamsT

from zcore import ZcoreError
from zcore_optim_nvme import _layout
from zcore_optim_nvme._adam import UNBIASED_STEP, adam_update
from zcore_optim_nvme._errors import OptionError, check_fraction
from zcore_optim_nvme._offloaded import OffloadedState

_Group = dict[str, Any]

# What a checkpoint means when it lacks the key: torch.optim.Adam writes no `bias_correction`, and once wrote fewer.
_IMPLIED_OPTIONS = {
    "bias_correction": True,
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
}


class _Entry(NamedTuple):
    """A parameter, or a piece of one."""

    param: Tensor
    grad: Tensor
    state: dict[str, Any]


class HybridAdam(torch.optim.Optimizer):
    """Adam over parameters on any devices: fp32 ones on the host use the native kernel, the rest torch's code.

    It takes the arguments of `torch.optim.Adam`, exchanges state dicts with it, and adds:

    Args:
        adamw_mode: Decouple weight decay, as `torch.optim.AdamW` does. `decoupled_weight_decay=False`, torch's
            spelling, also turns it off.
        bias_correction: Correct the moments for having started at zero.
        nvme_offload_fraction: The share of the state to keep on disk, in whole parameters.
        nvme_offload_dir: Where to keep that share. By default, in the system's temporary folder.
    """

    @property
    def zcore_update(self) -> str:
        if self._offloaded.fraction:
            raise OptionError(
                f"{type(self).__name__}: an engine keeps the optimizer's state itself. Leave nvme_offload_fraction "
                f'out, and launch with offload={{"name": "nvme", "fraction": {self._offloaded.fraction}}}.'
            )
        return "elementwise"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool | None = None,
        adamw_mode: bool = True,
        bias_correction: bool = True,
        nvme_offload_fraction: float = 0.0,
        nvme_offload_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        name = type(self).__name__
        check_fraction(f"{name}: nvme_offload_fraction", nvme_offload_fraction)
        self._offloaded = OffloadedState(nvme_offload_fraction, nvme_offload_dir)
        if decoupled_weight_decay and not adamw_mode:
            raise OptionError(f"{name}: decoupled_weight_decay=True contradicts adamw_mode=False. Give only one.")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": adamw_mode if decoupled_weight_decay is None else decoupled_weight_decay,
            "bias_correction": bias_correction,
        }
        _check_options(name, defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: _Group) -> None:
        if isinstance(param_group, dict) and "adamw_mode" in param_group:
            param_group.setdefault("decoupled_weight_decay", param_group.pop("adamw_mode"))
        super().add_param_group(param_group)
        # torch has now filled in the defaults and listed the parameters. A refused group must not stay.
        group = self.param_groups.pop()
        _check_options(type(self).__name__, group)
        for param in group["params"]:
            self._check_device(param)
        if self._offloaded.fraction and (group["capturable"] or group["differentiable"]):
            raise OptionError(f"{type(self).__name__}: state on disk is neither capturable nor differentiable.")
        self._offloaded.choose([p for p in group["params"] if p.requires_grad], len(_moment_keys(group)))
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with whole host tensors for what is on disk."""
        with self._offloaded.in_memory(self.state):
            packed = super().state_dict()
            return packed | {"state": {key: dict(own) for key, own in packed["state"].items()}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def shield(optimizer: object, saved: dict[str, Any]) -> dict[str, Any]:
            numbers = (number for group in saved["param_groups"] for number in group["params"])
            params = dict(zip(numbers, (p for group in self.param_groups for p in group["params"]), strict=False))
            known = saved["state"].keys() & params.keys()
            return saved | {
                "state": saved["state"] | {n: self._offloaded.shield(params[n], saved["state"][n]) for n in known}
            }

        with self.register_load_state_dict_pre_hook(shield) if self._offloaded.fraction else contextlib.nullcontext():
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        with self._offloaded.in_memory(self.state):
            state = defaultdict(dict, {param: dict(own) for param, own in self.state.items()})
        return super().__getstate__() | {"state": state, "_offloaded": self._offloaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("decoupled_weight_decay", self.defaults["decoupled_weight_decay"])
            for key, value in _IMPLIED_OPTIONS.items():
                group.setdefault(key, value)
            for param in group["params"]:
                if param_state := self.state.get(param):
                    param_state["step"] = _new_count(float(param_state["step"]), param, group)
            trained = [param for param in group["params"] if param.requires_grad or self.state.get(param)]
            self._offloaded.choose(trained, len(_moment_keys(group)))
        self._offloaded.adopt(self.state)

    # Dynamo cannot see through a call into C.
    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returned."""
        # Refuses to be captured in a graph without `capturable`. Older versions of torch have the second name.
        check = "_accelerator_graph_capture_health_check"
        getattr(self, check if hasattr(self, check) else "_cuda_graph_capture_health_check")()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        self._offloaded.require_whole()
        work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        # Checked first, so that a refusal does not leave half of a step behind.
        for group, params in work:
            self._offloaded.choose(params, len(_moment_keys(group)))  # those that were frozen until now
            for param in params:
                self._prepare(param, group)
        on_disk = []
        with self._offloaded.updating():
            for group, params in work:
                entries = [_Entry(param, param.grad, self.state[param]) for param in params]
                update = functools.partial(self._step_piece, group)
                on_disk += [(*entry, update) for entry in entries if entry.param in self._offloaded]
                with torch.set_grad_enabled(group["differentiable"]):
                    self._step_group(group, [entry for entry in entries if entry.param not in self._offloaded])
            self._offloaded.step(on_disk)
        return loss

    def _check_device(self, param: Tensor) -> None:
        """Any device will do."""

    def _prepare(self, param: Tensor, group: _Group) -> None:
        name = type(self).__name__
        self._check_device(param)
        if param.grad is not None and param.grad.layout != torch.strided:
            raise ZcoreError(
                f"{name}: a parameter of shape {list(param.shape)} has a sparse gradient. "
                "Give it to torch.optim.SparseAdam, or build its module with sparse=False."
            )
        state = self.state[param]
        if not state:
            state["step"] = _new_count(0, param, group)
            state.update({key: self._offloaded.zeros_like(param) for key in _moment_keys(group)})
        for key in _moment_keys(group):
            if key not in state or (isinstance(state[key], Tensor) and state[key].shape != param.shape):
                found = f"shape {list(state[key].shape)}" if key in state else "nothing"
                raise ZcoreError(
                    f"{name}: for a parameter of shape {list(param.shape)}, the state holds {found} as {key}. "
                    "Load state that was saved for this model, with the same amsgrad."
                )

    def _step_piece(self, group: _Group, param: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        self._step_group(group, [_Entry(param, grad, state)])

    def _step_group(self, group: _Group, entries: list[_Entry]) -> None:
        native = not (group["amsgrad"] or group["capturable"] or group["differentiable"])
        fusable, others = [], []
        for entry in entries:
            param, grad, state = entry
            if native and param.is_cpu and param.dtype == torch.float32:
                step = int(state["step"]) + 1
                adam_update(
                    param,
                    grad,
                    state["exp_avg"],
                    state["exp_avg_sq"],
                    step=step,
                    lr=group["lr"],
                    betas=group["betas"],
                    eps=group["eps"],
                    weight_decay=group["weight_decay"],
                    decoupled=group["decoupled_weight_decay"],
                    bias_correction=group["bias_correction"],
                    maximize=group["maximize"],
                )
                state["step"].fill_(step)
            # On the host, torch's fused Adam walks memory in order and does not look at strides.
            elif group["fused"] and param.is_floating_point() and (not param.is_cpu or _is_flat(entry, group)):
                fusable.append(entry)
            else:
                others.append(entry)
        if fusable:
            self._step_with_torch(group, fusable, fused=True)
        # One device at a time, so that each gets the implementation that torch would choose for it.
        for device in dict.fromkeys(entry.param.device for entry in others):
            on_device = [entry for entry in others if entry.param.device == device]
            self._step_with_torch(group, on_device, fused=None if group["fused"] is None else False)

    def _step_with_torch(self, group: _Group, entries: list[_Entry], fused: bool | None) -> None:
        params, grads, states = map(list, zip(*entries, strict=True))
        counts = [state["step"] for state in states]
        torch_adam(
            params,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            counts if group["bias_correction"] else [torch.full_like(count, UNBIASED_STEP) for count in counts],
            foreach=group["foreach"],
            capturable=group["capturable"],
            differentiable=group["differentiable"],
            fused=fused,
            has_complex=any(param.is_complex() for param in params),
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=group["amsgrad"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
        )
        if not group["bias_correction"]:
            for count in counts:
                count += 1


class CPUAdam(HybridAdam):
    """`HybridAdam` for a model that is wholly on the host: it refuses a parameter on any other device."""

    zcore_update = HybridAdam.zcore_update  # an engine does not take a declaration to be inherited

    def _check_device(self, param: Tensor) -> None:
        if param.device.type != "cpu":
            raise ZcoreError(
                f"CPUAdam: a parameter of shape {list(param.shape)} is on {param.device}, not on the CPU. "
                "Use HybridAdam, which takes parameters on any device."
            )


def _is_flat(entry: _Entry, group: _Group) -> bool:
    return _layout.are_flat([entry.param, entry.grad, *(entry.state[key] for key in _moment_keys(group))])


def _moment_keys(group: _Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")


def _new_count(value: float, param: Tensor, group: _Group) -> Tensor:
    # torch's fused and capturable code reads the count on the parameter's device.
    device = param.device if group["fused"] or group["capturable"] else "cpu"
    return torch.tensor(value, dtype=torch.float32, device=device)


def _check_options(name: str, options: _Group) -> None:
    for key in ("lr", "eps", "weight_decay"):
        if not _is_below(options[key], float("inf")):
            raise OptionError(f"{name}: {key}={options[key]!r} is invalid. It must be one finite number, at least 0.")
    betas = options["betas"]
    if not (hasattr(betas, "__len__") and len(betas) == 2 and all(_is_below(beta, 1) for beta in betas)):
        raise OptionError(f"{name}: betas={betas!r} is invalid. It must be two numbers, each at least 0 and below 1.")
    for key in ("foreach", "differentiable"):
        if options["fused"] and options[key]:
            raise OptionError(f"{name}: fused=True and {key}=True exclude each other. Give only one.")


def _is_below(value: Any, limit: float) -> bool:
    """Whether `value` is a single number in [0, limit). NaN is not."""
    if isinstance(value, Tensor) and value.numel() != 1:
        return False
    try:
        return bool(0 <= value < limit)
    except (TypeError, ValueError):
        return False
