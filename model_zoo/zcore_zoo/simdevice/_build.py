"""Compiles the device into a per-user cache, without loading it."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from zcore import ZcoreError

_SOURCES = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


def build() -> Path:
    """Compile the device unless it is cached, and return the library. Nothing is loaded."""
    _refuse_other_accelerator()
    library = _cache() / f"simdevice-{_fingerprint()}.so"
    if library.exists():
        return library
    compiler = _compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        lock = library.with_suffix(".lock").open("w")
    except OSError as error:
        raise ZcoreError(
            f"the simulated device cannot write its cache: {error}. Set XDG_CACHE_HOME to a writable directory."
        ) from error
    with lock:
        # The kernel drops this lock when its holders die, so a killed build blocks nobody.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            _compile(compiler, library, lock.fileno())
    return library


def _refuse_other_accelerator() -> None:
    name = torch._C._get_privateuse1_backend_name()
    if name not in ("privateuseone", "sim"):
        raise ZcoreError(
            f'the simulated device needs torch\'s PrivateUse1 slot, which "{name}" holds. '
            f'Run in a process that does not load "{name}".'
        )
    accelerator = torch.accelerator.current_accelerator()
    # An accelerator that is only compiled in (CUDA wheels on a machine without a GPU) is no clash.
    if accelerator is not None and accelerator.type != "sim" and torch.get_device_module(accelerator).device_count():
        raise ZcoreError(
            f'the simulated device would replace "{accelerator.type}" as the one accelerator that torch allows. '
            f'Test on "{accelerator.type}", or hide it (for CUDA, CUDA_VISIBLE_DEVICES="").'
        )


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "zcore"


def _sources(pattern: str) -> list[Path]:
    return sorted(_SOURCES.glob(pattern))


def _flags() -> list[str]:
    abi = int(torch.compiled_with_cxx11_abi())
    # Unoptimised, a small operator takes six times as long. The build's time goes into parsing torch's headers.
    return ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]


def _fingerprint() -> str:
    versions = (torch.__version__, torch.version.git_version, sys.implementation.cache_tag, os.uname().machine)
    digest = hashlib.sha256(repr((versions, _flags())).encode())
    for source in _sources("*.h") + _sources("*.cpp"):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise ZcoreError(f"the simulated device needs a C++ compiler (looked for {tried}). Install g++, or set CXX.")


def _compile(compiler: list[str], library: Path, lock: int) -> None:
    partial = library.with_suffix(".partial")
    # One translation unit, because parsing torch's headers is most of the work.
    unit = "".join(f'#include "{source.name}"\n' for source in _sources("*.cpp"))
    headers = ["-isystem", str(_TORCH / "include")]
    libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(
        [*compiler, *_flags(), *headers, "-x", "c++", "-", "-o", str(partial), *libraries],
        input=unit,
        text=True,
        capture_output=True,
        cwd=_SOURCES,  # where the unit's includes are found
        pass_fds=[lock],  # a compiler that outlives this process keeps the next build off its output
    )
    if result.returncode:
        raise ZcoreError(
            f"{compiler[0]} could not compile the simulated device for torch {torch.__version__} "
            f"(exit status {result.returncode}):\n{result.stderr[-4000:]}"
        )
    partial.replace(library)
