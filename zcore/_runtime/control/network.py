"""Chooses the address at which the other ranks reach this one."""

import contextlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

from zcore._kernel.errors import ZcoreError

LOOPBACK = "127.0.0.1"
_GET_FLAGS, _GET_ADDRESS = 0x8913, 0x8915  # Linux's SIOCGIFFLAGS and SIOCGIFADDR
_RUNNING = 0x40
_BRIDGES = ("docker", "virbr", "br-")  # these lead to containers, and not to other hosts


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def gloos_address() -> str | None:
    """That of the interface which the user has named for gloo."""
    return _interfaces().get(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])


def outward_address(towards: Iterable[str]) -> str | None:
    """An address for other hosts: on an interface that is named for NCCL, or else on the route to one of these."""
    routes = [address for address in map(_source_of_route, towards) if address and not is_loopback(address)]
    named = _nccls_addresses()
    choices = [address for address in routes if address in named] + named + routes
    return choices[0] if choices else None


def any_outward_address() -> str:
    """The last resort, when no rank knows a route to another."""
    for name, address in _interfaces().items():
        if not is_loopback(address) and not name.startswith(_BRIDGES):
            return address
    raise ZcoreError(
        f"The ranks are on several hosts, but {socket.gethostname()} has no address besides loopback. "
        "Set GLOO_SOCKET_IFNAME to the interface that joins them."
    )


def point_gloo_at(address: str) -> None:
    """Left alone, gloo advertises what the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    by_name = _source_of_route(socket.gethostname())
    if by_name is None or is_loopback(by_name) or address in _nccls_addresses():
        for name in [name for name, each in _interfaces().items() if each == address][:1]:
            os.environ["GLOO_SOCKET_IFNAME"] = name


def matching_interfaces(pattern: str, names: Sequence[str]) -> list[str]:
    """By NCCL_SOCKET_IFNAME's rules: prefixes with commas between, after `^` to exclude and `=` for whole names."""
    pattern = pattern.strip()
    excludes, pattern = pattern.startswith("^"), pattern.removeprefix("^")
    whole, pattern = pattern.startswith("="), pattern.removeprefix("=")
    words = [word.strip() for word in pattern.split(",") if word.strip()]
    listed = [name for word in words for name in names if (name == word if whole else name.startswith(word))]
    return [name for name in names if name not in listed] if excludes else listed


def _nccls_addresses() -> list[str]:
    interfaces = _interfaces()
    names = matching_interfaces(os.environ.get("NCCL_SOCKET_IFNAME", ""), list(interfaces))
    names.sort(key=lambda name: name.startswith(_BRIDGES))
    return [interfaces[name] for name in names if not is_loopback(interfaces[name])]


def _source_of_route(host: str) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)  # sends nothing; it only chooses the route
                return probe.getsockname()[0]
    return None


def _interfaces() -> dict[str, str]:
    """The address of each interface that is running, IPv4 where it has both. Only Linux says."""
    found: dict[str, str] = {}
    with contextlib.suppress(OSError, ImportError), socket.socket() as probe:
        import fcntl

        for _, name in socket.if_nameindex():
            request = struct.pack("256s", name.encode())
            with contextlib.suppress(OSError):
                if struct.unpack_from("H", fcntl.ioctl(probe, _GET_FLAGS, request), 16)[0] & _RUNNING:
                    found[name] = socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, request)[20:24])
    with contextlib.suppress(OSError):
        for digits, _, _, scope, _, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if scope == "00":  # global
                found.setdefault(name, str(ipaddress.IPv6Address(int(digits, 16))))
    return found
