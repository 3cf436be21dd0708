import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_topology() -> dict[str, str]:
    return {"tensor": "zcore_tensor._topology:TensorTopology"}
