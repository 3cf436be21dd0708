import zcore

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_models() -> dict[str, str]:
    return {
        "small": "zcore_zoo._models.small:register",
        "attention": "zcore_zoo._models.attention:register",
        "language": "zcore_zoo._models.language:register",
        "cases": "zcore_zoo._cases:register",
    }


@zcore.hookimpl
def zcore_commands() -> dict[str, str]:
    return {"check": "zcore_zoo._kit.command:Check"}
