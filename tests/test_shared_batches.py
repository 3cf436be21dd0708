"""Context and tensor parallelism together, and with the other topologies."""

import pytest

from parallel_support import CONTEXT, TENSOR, check_parity, language_model
from zcore_zoo import spawn

ARRANGEMENTS = {"context": CONTEXT, "tensor": TENSOR, "both": [CONTEXT, TENSOR]}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma2", "olmo2", "mixtral"])
def test_transformers_models_match_plain_pytorch(family, arrangement):
    model = language_model(family)
    spawn(lambda: check_parity(model, ARRANGEMENTS[arrangement]) and None, 4)
