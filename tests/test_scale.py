"""One rank among many, on the fake process group."""

import functools
import runpy

import pytest

from support import ROOT
from zcore_zoo import spawn

pytestmark = pytest.mark.slow

LAYER = 1024 * 1025 * 4  # bytes


def test_a_ranks_state_shrinks_with_more_ranks_and_its_messages_do_not_grow():
    one_of_many = runpy.run_path(str(ROOT / "benchmarks/scale.py"))["one_of_many"]
    runs = {ranks: spawn(functools.partial(one_of_many, ranks), 1)[0] for ranks in (8, 512, 4096)}
    for ranks, (held, meetings, said, collectives, _) in runs.items():
        assert held <= 4 * 24 * LAYER / ranks + 4 * LAYER  # a share of the state, and a few reused buffers
        assert (meetings, collectives) == (4, runs[8][3]) and said < 1.1 * runs[8][2]
