"""bitsandbytes' 4-bit and 8-bit weights, and its optimizers.

Its layers assign to their weights and biases as they run. On a sharded tensor that is a write, for which all ranks must
meet. So each layer is brought into a state in which those assignments change nothing.
"""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import zcore


def _library() -> Any:
    """It is imported by the time that one of its classes is met. `zcore plugins` must do without it."""
    return importlib.import_module("bitsandbytes")


class Weights(zcore.WeightFormat):
    """Such a parameter's own memory holds the codes. Its tables of values are small constants, and stay whole."""

    def inner_tensors(self, parameter: Any) -> dict[str, torch.Tensor] | None:
        layers = _library().nn
        if isinstance(parameter, layers.Params4bit) and (state := parameter.quant_state) is not None:
            nested = {"nested_absmax": state.state2.absmax, "nested_offset": state.offset} if state.nested else {}
            return {"absmax": state.absmax} | nested
        if isinstance(parameter, layers.Int8Params) and parameter.SCB is not None and not parameter.has_fp16_weights:
            return {"SCB": parameter.SCB}
        return None

    def adapt(self, module: Any, parameter: Any, device: torch.device) -> None:
        layers = _library().nn
        if isinstance(parameter, layers.Params4bit):
            _adapt_4bit(module, parameter, device)
        elif isinstance(parameter, layers.Int8Params):
            _adapt_8bit(module, parameter, device)
        if isinstance(module, layers.Linear4bit | layers.Linear8bitLt) and module.bias is not None:
            _cast_bias_at_each_call(module)


def _adapt_4bit(module: Any, weight: Any, device: torch.device) -> None:
    if weight.quant_state is None:
        _quantize_4bit(weight, device)
        module.quant_state = weight.quant_state
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        _undo_packing(module, weight)
    module.support_avx512bf16_for_cpu = False
    for state in filter(None, (weight.quant_state, weight.quant_state.state2)):
        state.code = state.code.to(device)


def _undo_packing(module: Any, weight: Any) -> None:
    """On some CPUs, an evaluation leaves the weight packed for a kernel that cannot train."""
    module.state_dict()  # the library's public way to unpack
    state = weight.quant_state
    if state.absmax.dim() == 2:  # without double quantization, it leaves the scales transposed and in bf16
        state.absmax = state.absmax.T.flatten().float()


def _quantize_4bit(weight: Any, device: torch.device) -> None:
    """As moving it to the device would. One on the meta device gets only its shapes, and real tables."""
    if not weight.is_meta:
        weight.to(device)
        return
    quantize = _library().functional.quantize_4bit
    options = {key: getattr(weight, key) for key in ("blocksize", "compress_statistics", "quant_type", "quant_storage")}
    with torch.device("cpu"):  # the library makes its tables on the default device, and keeps one for good
        _, real = quantize(torch.ones(weight.blocksize), **options)
        weight.data, weight.quant_state = quantize(weight.data, **options)
    weight.quant_state.code, weight.bnb_quantized = real.code, True
    if real.nested:
        weight.quant_state.state2.code = real.state2.code
        weight.quant_state.offset = real.offset  # the layer's state_dict() reads it, even before a load


def _adapt_8bit(module: Any, weight: Any, device: torch.device) -> None:
    if weight.has_fp16_weights:
        raise zcore.ZcoreError(
            "An 8-bit layer with has_fp16_weights=True quantizes its weight anew at each step, which cannot be "
            "sharded. Use has_fp16_weights=False with an adapter, or an ordinary layer."
        )
    state = getattr(module, "state", None)
    if weight.SCB is None and state is not None:  # the layer's first call has taken it over
        weight.SCB = state.SCB
    if weight.SCB is None and weight.is_meta:
        weight.data, weight.SCB = (
            weight.data.to(torch.int8),
            torch.empty(len(weight), dtype=torch.float32, device="meta"),
        )
    elif weight.SCB is None:
        weight.to(device)
    weight.CB = None  # a second name for the codes, which would keep them whole
    if state is not None:
        state.CB, state.SCB = weight, weight.SCB


def _cast_bias_at_each_call(module: torch.nn.Module) -> None:
    if not vars(module).get("_zcore_casts_bias"):
        vars(module)["_zcore_casts_bias"] = True
        module.register_forward_pre_hook(_show_cast_bias, with_kwargs=True)
        module.register_forward_hook(_hide_cast_bias, always_call=True)


def _show_cast_bias(module: Any, args: Any, kwargs: Any) -> None:
    """An attribute of the instance hides the parameter, which the layer would otherwise cast for good."""
    given = args[0] if args else kwargs["x"]
    vars(module)["bias"] = module.bias.to(getattr(module, "compute_dtype", None) or given.dtype)


def _hide_cast_bias(module: torch.nn.Module, args: Any, output: Any) -> None:
    vars(module).pop("bias", None)


class Optimizers(zcore.OptimizerRules):
    """Their blocks run over a whole tensor, and a small tensor gets none, so a shard would be rounded differently."""

    def update(self, optimizer: torch.optim.Optimizer) -> str | None:
        is_stock = type(optimizer).__module__.startswith("bitsandbytes.")
        return "per_tensor" if is_stock and isinstance(optimizer, _library().optim.optimizer.Optimizer8bit) else None

    @contextlib.contextmanager
    def standing_in(self, optimizer: Any, parameters: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
        """Its manager overrides options, as for an embedding's state, by a parameter's identity or its place."""
        if (manager := getattr(optimizer, "mng", None)) is None:
            yield
            return
        overrides = _overrides(manager, optimizer)
        optimizer.mng = _Manager({id(stand_in): overrides.get(id(each), {}) for stand_in, each in parameters.items()})
        try:
            yield
        finally:
            optimizer.mng = manager


class _Manager:
    """What an optimizer reads of its manager, for one call of `step`."""

    def __init__(self, overrides: dict[int, dict[str, Any]]) -> None:
        self.pid2config = overrides
        self.index2config: dict[tuple[int, int], dict[str, Any]] = {}
        self.module_weight_config_triple = ()


def _overrides(manager: Any, optimizer: torch.optim.Optimizer) -> dict[int, dict[str, Any]]:
    """By the id of each parameter."""
    by_identity = manager.pid2config | {
        id(getattr(module, name)): options for module, name, options in manager.module_weight_config_triple
    }
    by_place = {
        id(parameter): manager.index2config.get((number, place), {})
        for number, group in enumerate(optimizer.param_groups if manager.index2config else ())
        for place, parameter in enumerate(group["params"])
    }
    return {key: by_place.get(key, {}) | by_identity.get(key, {}) for key in by_place | by_identity}
