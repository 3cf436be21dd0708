import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_placement() -> dict[str, str]:
    return {name: f"zcore_gemini._policies:{name.title()}Placement" for name in ("host", "static", "auto")}


@zcore.hookimpl
def zcore_activations() -> dict[str, str]:
    return {"auto": "zcore_gemini._activations.strategy:AutoActivations"}


@zcore.hookimpl
def zcore_commands() -> dict[str, str]:
    return {"trace": "zcore_gemini._trace_command:Trace", "plan": "zcore_gemini._plan.command:Plan"}
