import importlib.metadata

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_status() -> str:
    return f"from_pretrained and Trainer, on transformers {importlib.metadata.version('transformers')}"
