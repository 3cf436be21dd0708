"""The conformance kit, in one group of ranks and in two."""

import pytest

from zcore_zoo import conformance

PAIRS = {"name": "tensor", "size": 2}

test_conforms = pytest.mark.sample(3)(pytest.mark.slow(keep=1)(conformance("topology", PAIRS, ranks=(2, 4))))
