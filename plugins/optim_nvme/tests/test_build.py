import ctypes
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from zcore_optim_nvme import _library
from zcore_optim_nvme._adam import Rule, adam_update, update_small
from zcore_optim_nvme._small_state import _AVERAGES, _SQUARES, encode

pytestmark = pytest.mark.install

PROJECT = Path(__file__).parents[1]
LIBRARY = "zcore_optim_nvme/libadam.so"
COMPILER = os.environ.get("CC", sysconfig.get_config_var("CC") or "cc").split()[0]
NO_COMPILER = {"CC": "/nonexistent"}

needs_compiler = pytest.mark.skipif(shutil.which(COMPILER) is None, reason="no C compiler")
needs_kernel = pytest.mark.skipif(_library.load() is None, reason=_library.describe())


def python(*args, cwd=None, **env):
    done = subprocess.run([sys.executable, *args], cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def backend(hook, source, output, **env):
    python("-c", f"from setuptools import build_meta; build_meta.{hook}({str(output)!r})", cwd=source, **env)


def copy_source(folder):
    ignore = shutil.ignore_patterns("build", "*.so", "*.egg-info", "__pycache__", "tests")
    return shutil.copytree(PROJECT, folder / "source", ignore=ignore)


def unpacked_wheel(source, folder, **env):
    flags = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
    python("-m", "pip", "wheel", *flags, "--wheel-dir", folder, source, **env)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return wheel.name, folder / "site"


def description(site):
    return python("-c", "from zcore_optim_nvme._library import describe; print(describe())", cwd=site)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A source tree from the sdist, and its wheel. The kernel is the portable one, which this CPU may never choose."""
    folder = tmp_path_factory.mktemp("built")
    backend("build_sdist", copy_source(folder), folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "sdist", filter="data")
    (source,) = (folder / "sdist").iterdir()
    return source, *unpacked_wheel(source, folder, CPPFLAGS="-DZCORE_PORTABLE")


@needs_compiler
def test_the_sdist_builds_a_wheel_for_any_python_with_the_kernel_in_it(built):
    _, name, site = built
    assert "-py3-none-" in name and not name.endswith("-any.whl")
    assert (site / LIBRARY).exists()
    assert description(site) == "native Adam kernel"


@needs_compiler
@needs_kernel
def test_the_portable_kernel_gives_the_same_bits_as_the_one_for_this_cpu(built, monkeypatch):
    ours, portable = _library.load(), ctypes.CDLL(str(built[2] / LIBRARY))
    portable.zcore_adam.argtypes = ours.zcore_adam.argtypes
    # Every 16-bit gradient, and weights of every magnitude that include ties in both formats.
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    weights = ((patterns << 16) + (patterns // 3 % 16 << 12)).view(torch.float32)
    halves = [torch.bfloat16, torch.float16]
    grads = [weights.flip(0), *(patterns.short().flip(0).view(dtype) for dtype in halves)]
    rules = [(0.0, 0.9, True), (0.01, 0.9, True), (0.01, 0.2, False)]
    for grad, dtype, (lr, beta1, decoupled) in itertools.product(grads, halves, rules):
        rule = {"lr": lr, "betas": (beta1, 0.99), "eps": 1e-8, "weight_decay": 0.1, "decoupled": decoupled}
        results = []
        for library in (ours, portable):
            monkeypatch.setattr(_library, "load", lambda library=library: library)
            weight, low = weights.clone(), torch.empty_like(weights, dtype=dtype)
            moments = torch.ones_like(weights), torch.ones_like(weights)
            adam_update(weight, grad, *moments, step=3, grad_scale=0.3, low=low, **rule)
            results.append((weight, *moments, low))
        assert_close(*results, rtol=0, atol=0, equal_nan=True)


@needs_compiler
@needs_kernel
@pytest.mark.parametrize("forms", [[torch.bfloat16] * 2, [_AVERAGES, _SQUARES]], ids=["bf16", "8bit"])
def test_the_portable_kernel_rounds_small_moments_alike(forms, built, monkeypatch):
    ours, portable = _library.load(), ctypes.CDLL(str(built[2] / LIBRARY))
    portable.zcore_adam.argtypes = ours.zcore_adam.argtypes
    grads = torch.randn(5, 3000) * torch.randn(3000).mul(8).exp()
    grads[:, :300] = 0
    results = []
    for library in (ours, portable):
        monkeypatch.setattr(_library, "load", lambda library=library: library)
        weight, low = torch.ones(3000), torch.empty(3000, dtype=torch.bfloat16)
        moments = [encode(form, torch.zeros(3000), None) for form in forms]
        for step, grad in enumerate(grads, 1):
            rule = Rule.of(step, 0.01, (0.9, 0.999), 1e-8, 0.1, True, True, False, 0.3)
            update_small(rule, False, [weight, grad, *moments, low], forms)
        results.append((weight, *moments, low))
    assert_close(*results, rtol=0, atol=0)


ONE_STEP = """
import torch
from zcore_optim_nvme import CPUAdam

weight = torch.zeros(3)
weight.grad = torch.tensor([2.0, -3.0, 0.0])
with torch.profiler.profile() as profile:
    CPUAdam([weight], lr=0.5).step()
torch.testing.assert_close(weight, torch.tensor([-0.5, 0.5, 0.0]))
assert "aten::_fused_adamw_" in {event.name for event in profile.events()}
"""


def test_with_no_compiler_the_wheel_trains_on_fused_adam_despite_an_earlier_build(built, tmp_path):
    source = shutil.copytree(built[0], tmp_path / "source")
    (source / LIBRARY).write_text("from an earlier editable install")
    _, site = unpacked_wheel(source, tmp_path, **NO_COMPILER)
    assert not (site / LIBRARY).exists()
    assert description(site).startswith("torch's fused Adam, because no compiler was found at install")
    python("-c", ONE_STEP, cwd=site)


def test_with_no_compiler_an_editable_install_drops_the_earlier_library(tmp_path):
    source = copy_source(tmp_path)
    (source / LIBRARY).write_text("from an earlier editable install")
    backend("build_editable", source, tmp_path, **NO_COMPILER)
    assert not (source / LIBRARY).exists()


def test_a_damaged_library_is_reported_in_one_line(tmp_path):
    source = copy_source(tmp_path)
    (source / LIBRARY).write_text("not a library")
    (line,) = description(source).splitlines()
    assert line.startswith("torch's fused Adam, because the native kernel failed to load")
    assert "libadam.so" in line


THREADS = """
import os
import sys
from pathlib import Path

from zcore_optim_nvme._library import describe

def runtimes():
    files = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    return {file for file in files if file.name.startswith(("libgomp", "libomp", "libiomp"))}

describe()
assert "torch" not in sys.modules and not runtimes()

import torch
from zcore_optim_nvme._adam import adam_update

def new_threads(action):
    before = set(os.listdir("/proc/self/task"))
    action()
    return len(set(os.listdir("/proc/self/task")) - before)

def step(size):
    tensors = [torch.frombuffer(bytearray(4 * size), dtype=torch.float32) for _ in range(4)]
    adam_update(*tensors, step=1, lr=0.1, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0, decoupled=True)

torch.set_num_threads(3)
loaded = runtimes()
print(new_threads(lambda: step(1000)), new_threads(lambda: step(10**6)), new_threads(lambda: torch.ones(10**6).exp()))
assert runtimes() == loaded
"""


@needs_kernel
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_loads_without_torch_and_then_shares_its_threads():
    # A small tensor starts none, a large one fills the team of three, and torch then finds its team ready.
    assert python("-c", THREADS).split() == ["0", "2", "0"]
