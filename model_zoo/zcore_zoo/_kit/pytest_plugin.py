"""Runs the kit under pytest. Every pytest run imports this, so it imports neither torch nor pytest itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import zcore


def conformance(
    kind: str | None = None,
    strategy: str | Mapping[str, Any] | None = None,
    *,
    models: str | None = None,
    ranks: Sequence[int] = (2,),
    device: str = "cpu",
) -> Callable[[Any], None]:
    """A test function that runs the kit on a strategy; or on all that are installed, of one kind or of every kind.

    Bind it to a name that starts with `test_`. `strategy` is a name or a table, as in the settings.
    """

    def test(zcore_check: Any) -> None:
        if (reason := zcore_check.run()) is not None:
            import pytest

            pytest.skip(reason)

    def collect(config: Any) -> list[Any]:
        from zcore_zoo._kit.checks import KINDS, checks

        options = {"ranks": ranks, "device": device, "exhaustive": config.getoption("--zcore-all")}
        return [
            check
            for each_kind in ([kind] if kind else KINDS)
            for each in ([strategy] if strategy else zcore.installed(each_kind))
            for check in checks(each_kind, each, models=config.getoption("--zcore-models") or models, **options)
        ]

    vars(test)["zcore_checks"] = collect
    return test


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("zcore")
    group.addoption("--zcore-all", action="store_true", help="run every combination, not a covering subset")
    group.addoption("--zcore-models", metavar="NAME_OR_TAG", help="run the conformance kit on these zoo entries only")


def pytest_generate_tests(metafunc: Any) -> None:
    if collect := getattr(metafunc.function, "zcore_checks", None):
        metafunc.parametrize("zcore_check", collect(metafunc.config), ids=lambda check: check.id)
