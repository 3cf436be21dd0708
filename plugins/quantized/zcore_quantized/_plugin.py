import importlib.metadata
import importlib.util

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_weights() -> dict[str, str]:
    return {"bitsandbytes": "zcore_quantized._bitsandbytes:Weights", "torchao": "zcore_quantized._torchao:Weights"}


@zcore.hookimpl
def zcore_optimizers() -> dict[str, str]:
    return {
        "bitsandbytes": "zcore_quantized._bitsandbytes:Optimizers",
        "torchao": "zcore_quantized._torchao:Optimizers",
    }


@zcore.hookimpl
def zcore_status() -> str:
    found = [name for name in ("bitsandbytes", "torchao") if importlib.util.find_spec(name)]
    versions = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in found)
    return f"on {versions}" if found else "neither bitsandbytes nor torchao is installed"
