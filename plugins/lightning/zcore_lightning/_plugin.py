import importlib.metadata

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_status() -> str:
    return f"strategies for the Trainer and Fabric, on lightning {importlib.metadata.version('lightning')}"
