"""The kernel's own entry module: its strategies are registered as any plugin's are."""

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_placement() -> dict[str, str]:
    return {"device": "zcore._strategies.trivial:DevicePlacement"}


@zcore.hookimpl
def zcore_offload() -> dict[str, str]:
    return {"none": "zcore._strategies.trivial:NoOffload"}


@zcore.hookimpl
def zcore_topology() -> dict[str, str]:
    return {"data": "zcore._strategies.trivial:DataTopology", "hybrid": "zcore._strategies.trivial:HybridTopology"}


@zcore.hookimpl
def zcore_commands() -> dict[str, str]:
    return {"plugins": "zcore._cli:Plugins", "export": "zcore._checkpoint.export:Export"}
