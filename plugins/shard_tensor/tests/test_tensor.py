from zcore_zoo import conformance

test_conforms = conformance("sharding", "tensor", models="small")
test_conforms_on_a_device = conformance("sharding", "tensor", models="custom_simple_net", device="sim")
