"""`activations="auto"` under the conformance kit, and on every entry of the zoo with all that it can do."""

import attrs
import pytest

from support import spawn_on_sim
from zcore_gemini._activations.strategy import AutoActivations
from zcore_zoo import compare as zoo_compare
from zcore_zoo import conformance, model_zoo

test_auto_conforms = pytest.mark.sample(2)(conformance("activations", "auto", models="custom_simple_net"))


class Ruthless(AutoActivations):
    """Evicts all it can after each module, and defers every wide product, so that the zoo's small models test it."""

    defers = True

    def setup(self, memory, stash, watcher):
        watcher = super().setup(memory, stash, watcher)
        self._keeper._smallest = 1
        self._keeper._beats_a_transfer = lambda held: True
        self._deferrer._is_too_large = lambda *_: self._is_exact and self.defers
        self._deferrer.make_if_it_fits = lambda formula, rows, needs_gradient: False
        self._deferrer.tiling = lambda *args, tiling=self._deferrer.tiling: attrs.evolve(tiling(*args), rows_at_once=3)
        return watcher

    def run(self, op, args, kwargs):
        self._is_exact = getattr(args and args[0], "itemsize", 0) >= 4  # a half's sum over tiles rounds another way
        return super().run(op, args, kwargs)

    def leave(self, module, output):
        super().leave(module, output)
        self._watcher.make_room(1 << 60, only_activations=True)


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize("entry", list(model_zoo))


@pytest.mark.slow
@pytest.mark.sample(6)
def test_the_zoo_trains_as_plain_pytorch_with_everything_recomputed_moved_or_tiled(entry):
    def rank():
        device = "cpu" if "cpu_only" in model_zoo[entry].tags else "sim"
        Ruthless.defers = "moe" not in model_zoo[entry].tags  # a router's logits get a hook after their use
        zoo_compare(entry, activations=Ruthless(), device=device)

    model_zoo[entry].preload()
    spawn_on_sim(rank, 2)
