import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_topology() -> dict[str, str]:
    return {"expert": "zcore_moe_ep._topology:ExpertTopology"}


@zcore.hookimpl
def zcore_models() -> dict[str, str]:
    return {"moe": "zcore_moe_ep._models:register"}
