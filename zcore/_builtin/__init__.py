"""The plugins that ship with the kernel. They are registered as any other is, and use only its public names.

Where one needs torch's internals, it takes them from `zcore._torch`, which knows nothing of the engine.
"""

import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_placement() -> dict[str, str]:
    return {"device": "zcore._builtin.strategies:DevicePlacement"}


@zcore.hookimpl
def zcore_activations() -> dict[str, str]:
    return {"keep": "zcore:ActivationStrategy"}


@zcore.hookimpl
def zcore_offload() -> dict[str, str]:
    return {"none": "zcore._builtin.strategies:NoOffload"}


@zcore.hookimpl
def zcore_topology() -> dict[str, str]:
    return {"data": "zcore._builtin.strategies:DataTopology", "hybrid": "zcore._builtin.strategies:HybridTopology"}


@zcore.hookimpl
def zcore_transforms() -> dict[str, str]:
    return {
        "model_libraries": "zcore._builtin.model_libraries:ModelLibraries",
        "tied_embeddings": "zcore._builtin.tied_embeddings:TiedEmbeddings",
        "large_products": "zcore._builtin.large_products:LargeProducts",
    }


@zcore.hookimpl
def zcore_observers() -> dict[str, str]:
    return {
        "report": "zcore._builtin.observers.reporter:Reporter",
        "profiler": "zcore._builtin.observers.profiler:ProfilerRanges",
        "log": "zcore._builtin.observers.log:DecisionLog",
    }


@zcore.hookimpl
def zcore_checkpoints() -> dict[str, str]:
    return {"safetensors": "zcore._builtin.checkpoints.format:SafetensorsFormat"}


@zcore.hookimpl
def zcore_formats() -> dict[str, str]:
    return {"json": "zcore._builtin.deepspeed.convert:read_json"}


@zcore.hookimpl
def zcore_commands() -> dict[str, str]:
    return {
        "plugins": "zcore._cli:Plugins",
        "export": "zcore._builtin.checkpoints.export:Export",
        "settings": "zcore._builtin.settings_command:PrintSettings",
    }
