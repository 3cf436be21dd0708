import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_sharding() -> dict[str, str]:
    return {"tensor": "zcore_shard_tensor._strategy:TensorShardStrategy"}
