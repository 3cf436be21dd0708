"""What transformers and diffusers say about precision, and what a checkpoint needs to know of them and of peft.

It goes by their attributes, and imports none of them that a model has not.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch

from zcore import Transform
from zcore._builtin.named_attention import divide_named_attention
from zcore._torch.dynamo import COMPILED_MODULE

CONFIGS = ("config", "generation_config")


class ModelLibraries(Transform):
    """Reads a model's own declarations of what must stay in fp32, and knows `generate`."""

    def kept_in_fp32(self, module: torch.nn.Module, low: torch.dtype) -> Iterable[str]:
        """diffusers has one list for both dtypes. transformers has a strict one for both, and the other is for fp16."""
        always: Any = getattr(module, "_keep_in_fp32_modules_strict", False)
        usual = getattr(module, "_keep_in_fp32_modules", None) if low is torch.float16 or always is False else None
        return [*(always or ()), *(usual or ())]

    def cast_by_autocast(self, module: torch.nn.Module) -> bool:
        return type(module).__name__ == "Conv1D"  # GPT-2's linear layer

    def looping_methods(self, module: torch.nn.Module) -> Iterable[str]:
        return ["generate"] if hasattr(type(module), "can_generate") and hasattr(type(module), "generate") else []

    def shares_batches(self, model: torch.nn.Module) -> None:
        divide_named_attention(model)


def with_own_adapter(model: Any) -> Any:
    """The model without torch.compile's wrapper, if it has a peft adapter, and is not just around one that has."""
    model = getattr(model, COMPILED_MODULE, model)
    return model if getattr(model, "peft_config", None) else None


def export_notes(model: Any) -> dict[str, Any]:
    """What a transformers model needs besides its tensors, to be opened where its training script is not."""
    model = getattr(model, COMPILED_MODULE, model)
    notes: dict[str, Any] = {}
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        notes["adapter"] = True
        model = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    if getattr(type(model), "config_class", None) is not None:
        for name in [name for name in CONFIGS if hasattr(getattr(model, name, None), "to_json_string")]:
            notes[name] = json.loads(getattr(model, name).to_json_string())
        notes.get("config", {})["architectures"] = [type(model).__name__]
        notes["tied"] = dict(getattr(model, "all_tied_weights_keys", None) or {})
    return {"transformers": notes} if notes else {}
