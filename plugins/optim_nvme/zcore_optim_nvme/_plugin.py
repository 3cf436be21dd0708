import zcore
from zcore_optim_nvme import _library

ZCORE_PLUGIN_API = 1


@zcore.hookimpl
def zcore_offload() -> dict[str, str]:
    return {"host": "zcore_optim_nvme._offload:HostOffload", "nvme": "zcore_optim_nvme._nvme:NvmeOffload"}


@zcore.hookimpl
def zcore_status() -> str:
    return _library.describe()
