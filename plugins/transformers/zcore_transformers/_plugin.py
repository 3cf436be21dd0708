import importlib.metadata

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_commands() -> dict[str, str]:
    return {"run": "zcore_transformers._run.command:Run"}


@zcore.hookimpl
def zcore_formats() -> dict[str, str]:
    return dict.fromkeys(["yaml", "yml"], "zcore_transformers._accelerate_yaml:read_yaml")


@zcore.hookimpl
def zcore_optimizers() -> dict[str, str]:
    return {"transformers": "zcore_transformers._adafactor:Adafactor"}


@zcore.hookimpl
def zcore_status() -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("transformers", "accelerate"))
    return f"from_pretrained, Trainer and Accelerator, on {' and '.join(versions)}"
