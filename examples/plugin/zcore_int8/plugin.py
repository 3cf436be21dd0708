"""The entry module. It imports no torch: the strategy is imported only when a user names it."""

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_sharding() -> dict[str, str]:
    return {"int8": "zcore_int8.strategy:Int8Strategy"}
