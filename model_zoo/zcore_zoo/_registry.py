"""The registry of models."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

import zcore
from zcore_zoo._case import Case


@attrs.frozen(kw_only=True)
class Entry:
    """A model of the zoo, with its data, its loss and the case that trains it."""

    name: str
    model_fn: Callable[[], torch.nn.Module]
    data_fn: Callable[[], Any]
    """Gives the model's input: a dict of keywords, a tuple of arguments or one tensor."""
    loss_fn: Callable[[Any], torch.Tensor]
    """Takes the model's output."""
    case: type[Case]
    """The loop that trains it."""
    tags: frozenset[str]
    requires: tuple[str, ...]

    def preload(self) -> None:
        """Import what it needs, so that forked ranks do not each have to."""
        for module in self.requires:
            importlib.import_module(module)


class ModelZoo(Mapping[str, Entry]):
    """Entries by name. Those of installed plugins are read at first use."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] | None = None

    def register(
        self,
        name: str,
        model_fn: Callable[[], torch.nn.Module],
        data_fn: Callable[[], Any],
        loss_fn: Callable[[Any], torch.Tensor],
        *,
        tags: Iterable[str] = (),
        requires: Iterable[str] = (),
    ) -> None:
        """Add a model that the ordinary loop trains. It is left out if a module that it `requires` is not installed.

        `data_fn` draws from torch's global generator, which is seeded differently for each step and share of the data.
        """

        class Ordinary(Case):
            """The usual loop, with clipping."""

            clip = 1.0

            def model(self) -> torch.nn.Module:
                return model_fn()

            def data(self) -> Any:
                return data_fn()

            def criterion(self, output: Any) -> torch.Tensor:
                return loss_fn(output)

        tags = frozenset({"model", *([tags] if isinstance(tags, str) else tags)})
        functions: Any = {"model_fn": model_fn, "data_fn": data_fn, "loss_fn": loss_fn}
        self._add(Entry(name=name, case=Ordinary, tags=tags, requires=tuple(requires), **functions))

    def register_case(self, case: type[Case]) -> type[Case]:
        """Add a model with a loop of its own, under its class's name in snake case. It can be a decorator."""
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", case.__name__).lower()
        alone = case()
        functions: Any = {"model_fn": alone.model, "data_fn": alone.data, "loss_fn": alone.criterion}
        self._add(
            Entry(name=name, case=case, tags=frozenset({"case", *case.tags}), requires=case.requires, **functions)
        )
        return case

    def get_sub_registry(self, keyword: str) -> dict[str, Entry]:
        """The entries with exactly that name or tag."""
        found = {name: entry for name, entry in self.items() if keyword == name or keyword in entry.tags}
        if not found:
            tags = sorted({tag for entry in self.values() for tag in entry.tags})
            models = [name for name, entry in self.items() if "model" in entry.tags]
            raise zcore.ZcoreError(
                f'No zoo entry has the name or tag "{keyword}". Tags: {", ".join(tags)}. Models: {", ".join(models)}. '
                "The language models need the package transformers."
            )
        return found

    def __getitem__(self, name: str) -> Entry:
        return self._loaded()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded())

    def __len__(self) -> int:
        return len(self._loaded())

    def _add(self, entry: Entry) -> None:
        if entry.name in self:
            raise zcore.ZcoreError(f'The zoo already has an entry named "{entry.name}". Choose another name.')
        if all(importlib.util.find_spec(module.partition(".")[0]) for module in entry.requires):
            self._loaded()[entry.name] = entry

    def _loaded(self) -> dict[str, Entry]:
        if self._entries is None:
            self._entries = {}
            try:
                for register in zcore.installed("models").values():
                    register(self)
            except BaseException:
                self._entries = None
                raise
        return self._entries


model_zoo = ModelZoo()
