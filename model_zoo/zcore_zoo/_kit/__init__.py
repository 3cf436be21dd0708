"""The conformance kit: checks that any strategy must pass."""

KINDS = ("sharding", "placement", "offload", "topology", "activations")
