"""Reads a plan: which layers are cut, and how."""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from zcore import ZcoreError, suggestion


class Style(enum.Enum):
    """transformers' many styles differ in what they send, which the engine works out. They come to these."""

    HEADS = enum.auto()  # columns, which attention then takes as whole heads
    COLUMNS = enum.auto()
    ROWS = enum.auto()
    WHOLE = enum.auto()


_STYLES = {"colwise": Style.HEADS, "colwiseparallel": Style.HEADS, "local_colwise": Style.HEADS}
_STYLES |= dict.fromkeys(
    ["colwise_gather_output", "colwise_rep", "packed_colwise", "unit_colwise", "embedding_colwise"], Style.COLUMNS
)
_STYLES |= dict.fromkeys(
    ["rowwise", "rowwiseparallel", "local_rowwise", "rowwise_split_input", "rowwise_rep", "packed_rowwise"], Style.ROWS
)
_STYLES |= {"embedding_rowwise": Style.ROWS}
_STYLES |= dict.fromkeys(
    ["replicate", "replicated_with_grad_allreduce", "sequence_parallel", "sequenceparallel", "mla_kv_a_proj"],
    Style.WHOLE,
)


def read_plan(plan: object) -> dict[str, Style] | None:
    """A style is one of transformers' names, or an instance of one of torch's classes."""
    if plan is None or plan == "auto":
        return None
    if not isinstance(plan, Mapping) or not plan or not all(isinstance(pattern, str) for pattern in plan):
        raise ZcoreError(
            f'topology "tensor": plan={plan!r} is not valid. Give a table such as {{"layers.*.up": "colwise"}}.'
        )
    styles = {}
    for pattern, style in _flattened(plan):
        name = (style if isinstance(style, str) else type(style).__name__).strip().lower()
        if name not in _STYLES:
            raise ZcoreError(
                f'topology "tensor": the plan gives "{pattern}" the style {style!r}.{suggestion(name, _STYLES)} '
                'Use "colwise", "rowwise" or "replicate".'
            )
        styles[pattern] = _STYLES[name]
    return styles


def _flattened(plan: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """TOML reads a key with dots and no quotes as tables inside tables."""
    for key, value in plan.items():
        pattern = prefix + key.strip()
        yield from _flattened(value, f"{pattern}.") if isinstance(value, Mapping) else [(pattern, value)]


def _matching(model: nn.Module, pattern: str, at_any_depth: bool) -> list[nn.Module]:
    """A star stands for any one name, or a part of it."""
    expression = re.compile(r"(.*\.)?" * at_any_depth + re.escape(pattern).replace(r"\*", "[^.]*"))
    return [module for name, module in model.named_modules(remove_duplicate=False) if expression.fullmatch(name)]


def styles_from_plan(model: nn.Module, plan: Mapping[str, Style], must_match: bool) -> dict[nn.Module, Style]:
    """A pattern is for the end of a module's name, so it also fits a model that has been wrapped."""
    styles: dict[nn.Module, Style] = {}
    for pattern, style in plan.items():
        modules = _matching(model, pattern, at_any_depth=True)
        if must_match and not modules:
            names = dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name, _ in model.named_modules())
            raise ZcoreError(
                f'topology "tensor": "{pattern}" in the plan matches no module of {type(model).__name__}.'
                f"{suggestion(pattern, names)}"
            )
        if style is not Style.WHOLE and (odd := [each for each in modules if not layers_in(each)]):
            raise ZcoreError(
                f'topology "tensor": "{pattern}" in the plan is a {type(odd[0]).__name__}, which cannot be cut. '
                "Name linear layers and embeddings."
            )
        styles |= dict.fromkeys(modules, style)
    return styles


def styles_from_config(model: nn.Module) -> dict[nn.Module, Style]:
    """What a style that is unknown here names stays whole, which is always right."""
    styles: dict[nn.Module, Style] = {}
    for owner in _from_transformers(model):
        if getattr(owner.config, "base_model_tp_plan", None):
            for pattern, name in (owner.tp_plan or {}).items():
                styles |= dict.fromkeys(_matching(owner, pattern, at_any_depth=False), _STYLES.get(name, Style.WHOLE))
    return styles


def vocabulary_styles(model: nn.Module) -> dict[nn.Module, Style]:
    styles: dict[nn.Module, Style] = {}
    for owner in _from_transformers(model):
        if owner.main_input_name == "input_ids":
            try:
                styles |= {owner.get_input_embeddings(): Style.ROWS, owner.get_output_embeddings(): Style.COLUMNS}
            except NotImplementedError:
                continue
    return {module: style for module, style in styles.items() if module is not None}


def _from_transformers(model: nn.Module) -> list[Any]:
    """By their classes, since peft's wrappers pass on any attribute."""
    return [module for module in model.modules() if hasattr(type(module), "tp_plan")]


def layers_in(module: nn.Module) -> list[nn.Module]:
    """A linear layer or an embedding. For peft's wrapper of one, that and then those of its adapters."""
    if _is_layer(module):
        return [module]
    is_wrapper = any(name in ("base_layer", "original_module") for name, _ in module.named_children())
    return list(filter(_is_layer, module.modules())) if is_wrapper else []


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"
