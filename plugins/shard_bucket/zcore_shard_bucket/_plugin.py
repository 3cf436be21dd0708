import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_sharding() -> dict[str, str]:
    return {"bucket": "zcore_shard_bucket._strategy:BucketTensorShardStrategy"}
