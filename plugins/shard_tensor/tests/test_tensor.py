import pytest

from zcore_zoo import conformance

test_conforms = pytest.mark.sample(10)(conformance("sharding", "tensor", models="small"))
test_conforms_on_a_device = pytest.mark.sample(5)(
    conformance("sharding", "tensor", models="custom_simple_net", device="sim")
)
