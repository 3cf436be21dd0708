import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_topology() -> dict[str, str]:
    return {"context": "zcore_context._topology:ContextTopology"}
