from zcore_zoo import conformance

test_int8 = conformance("sharding", "int8")
