"""The hooks that a plugin's entry module may implement.

Each is called once and returns factories by name. A factory is a callable, or a `"module:attribute"`
string that is imported only when a user names it. It is called with the options from the user's table.
"""

import argparse
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import pluggy

PLUGIN_API = 1
"""An entry module states the version that it was written for as `ZCORE_PLUGIN_API`. Unstated means 1."""

Factory = str | Callable[..., Any]

hookimpl = pluggy.HookimplMarker("zcore")
_hookspec = pluggy.HookspecMarker("zcore")


class Command(Protocol):
    """A subcommand of `zcore`. Its docstring is its help.

    One that passes options on to another tool may have that tool's `ArgumentParser` as its attribute `parser`.
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Add the subcommand's own arguments. `--json` is already there."""

    def run(self, arguments: argparse.Namespace) -> int:
        """Do the work and return the exit status."""


class Hooks(Protocol):
    """An entry module implements any of these as a function, and marks it with `zcore.hookimpl`."""

    @_hookspec
    def zcore_sharding(self) -> Mapping[str, Factory]:
        """Factories of `zcore.ShardingStrategy`, for the setting `sharding`."""

    @_hookspec
    def zcore_placement(self) -> Mapping[str, Factory]:
        """Factories of `zcore.PlacementStrategy`, for the setting `placement`."""

    @_hookspec
    def zcore_activations(self) -> Mapping[str, Factory]:
        """Factories of `zcore.ActivationStrategy`, for the setting `activations`."""

    @_hookspec
    def zcore_offload(self) -> Mapping[str, Factory]:
        """Factories of `zcore.OffloadStrategy`, for the setting `offload`."""

    @_hookspec
    def zcore_topology(self) -> Mapping[str, Factory]:
        """Factories of `zcore.TopologyStrategy`, for the setting `topology`."""

    @_hookspec
    def zcore_transforms(self) -> Mapping[str, Factory]:
        """Factories of `zcore.Transform`, for the setting `transforms`."""

    @_hookspec
    def zcore_observers(self) -> Mapping[str, Factory]:
        """Factories of `zcore.Observer`, for the setting `observers`."""

    @_hookspec
    def zcore_checkpoints(self) -> Mapping[str, Factory]:
        """Factories of `zcore.CheckpointFormat`, for the setting `checkpoints`."""

    @_hookspec
    def zcore_weights(self) -> Mapping[str, Factory]:
        """Factories of `zcore.WeightFormat`, by the package whose tensor subclasses each knows."""

    @_hookspec
    def zcore_optimizers(self) -> Mapping[str, Factory]:
        """Factories of `zcore.OptimizerRules`, by the package whose optimizers each knows."""

    @_hookspec
    def zcore_formats(self) -> Mapping[str, Factory]:
        """Readers of settings files, by suffix. Each takes the text, and gives the settings and the unneeded keys."""

    @_hookspec
    def zcore_commands(self) -> Mapping[str, Factory]:
        """Factories of `zcore.Command`, by subcommand."""

    @_hookspec
    def zcore_models(self) -> Mapping[str, Factory]:
        """Functions that are given an object with the zoo's `register` and `register_case`, and add entries."""

    @_hookspec
    def zcore_status(self) -> str:
        """One line about this installation of the plugin, for `zcore plugins`."""
