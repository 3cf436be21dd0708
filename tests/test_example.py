"""examples/finetune.py, run as a user runs it."""

import re
import runpy
import sys
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from support import ROOT, run, torchrun
from zcore_zoo import live_bytes, simdevice, spawn

EXAMPLE = ROOT / "examples" / "finetune.py"
MODEL = "distilbert/distilgpt2"


def plain_losses(text, steps, batch, length, dtype=torch.float32, ranks=1):
    """One process with the whole model. In bf16 it has fp32 masters, and adds the ranks' gradients up in fp32."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    weights = list(model.to(dtype).parameters())
    optimizer, sampler = torch.optim.AdamW(masters, lr=5e-5, fused=True), torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length + 1, (batch,), generator=sampler)
        inputs = torch.stack([tokens[start : start + length] for start in starts])
        losses = [model(input_ids=inputs[rank::ranks], labels=inputs[rank::ranks]).loss for rank in range(ranks)]
        by_rank = [torch.autograd.grad(loss, weights) for loss in losses]
        for master, *gradients in zip(masters, *by_rank, strict=True):
            master.grad = sum(gradient.float() for gradient in gradients) / ranks
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
        yield sum(losses).item() / ranks


@pytest.fixture
def text(tmp_path):
    """It is also in text.txt, as Windows saves it. The test is skipped if the model cannot be had."""
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    (tmp_path / "text.txt").write_text(topics["assignment"][:3000], "utf-8-sig", newline="\r\n")
    return topics["assignment"][:3000]


@pytest.fixture
def steps(request):
    """Without bf16 in the processor, a step of the model takes it ten seconds."""
    return 20 if request.config.getoption("--zcore-all") else 3


def fine_tuning(folder, settings, steps, length):
    options = ["--model", MODEL, "--text", folder / "text.txt", "--settings", settings, "--losses", folder / "losses"]
    return [*options, "--steps", steps, "--batch", 2, "--length", length, "--no-dropout"]


@pytest.mark.slow
@pytest.mark.sample(0)
def test_distilgpt2_on_two_ranks_follows_one_plain_process(text, steps, tmp_path):
    (expected,) = spawn(lambda: list(plain_losses(text, steps, batch=2, length=32)), 1, timeout=600)
    done = run(torchrun(EXAMPLE, *fine_tuning(tmp_path, ROOT / "examples" / "zcore.toml", steps, length=32)))
    losses = list(map(float, (tmp_path / "losses").read_text().split()))
    assert losses == pytest.approx(expected, abs=1e-3)
    assert steps < 10 or sum(losses[-5:]) < sum(losses[:5])
    assert "tokens/s" in done.stderr and "A sample" in done.stdout and f"Step {steps} took" in done.stdout


ON_A_DEVICE = """
import runpy, sys, torch
from zcore_zoo import simdevice

simdevice.install(devices=[0, 1], strict=True)
simdevice.set_capacity(int(sys.argv.pop(1)))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_distilgpt2_in_bf16_on_devices_too_small_for_it_follows_plain_mixed_precision(text, steps, tmp_path):
    """A rank's state is 82M parameters x 18 bytes / 2 ranks, or 737 MB. The devices themselves end at the budget."""
    budget, settings = 600 * 10**6, tmp_path / "zcore.toml"
    settings.write_text(f'precision = "bf16"\nplacement = "auto"\noffload = "host"\ndevice_memory = {budget}')
    (tmp_path / "on_a_device.py").write_text(ON_A_DEVICE)
    simdevice.build()
    with sdpa_kernel(SDPBackend.MATH):  # the simulated device's attention
        (expected,) = spawn(lambda: list(plain_losses(text, steps, 2, 16, torch.bfloat16, ranks=2)), 1, timeout=600)
    run(torchrun(tmp_path / "on_a_device.py", budget, EXAMPLE, *fine_tuning(tmp_path, settings, steps, length=16)))
    losses = list(map(float, (tmp_path / "losses").read_text().split()))
    assert losses[:2] == pytest.approx(expected[:2], abs=1e-5)  # before any master has rounded the other way
    assert losses == pytest.approx(expected, rel=2**-6)  # four roundings of bf16


def test_the_default_job_writes_words_of_its_text(request):
    if not request.config.getoption("--zcore-all"):
        pytest.skip("takes minutes, so it runs with --zcore-all. The install tests take a few steps of it.")
    sample = run(torchrun(EXAMPLE)).stdout.partition("A sample:")[2].rpartition("\nStep ")[0]
    words = re.findall(r"[A-Za-z]+", sample)[8:]  # after the prompt
    known = set(re.findall(r"[A-Za-z]+", " ".join(topics.values())))
    recognised = [word for word in words if word in known and len(word) > 1]
    assert len(recognised) > max(0.8 * len(words), 30) and len(set(recognised)) > 10, sample


@pytest.mark.slow
def test_with_no_settings_adam_is_native_and_a_models_weights_are_sharded_as_they_are_read(text):
    def rank():
        example = runpy.run_path(str(EXAMPLE))
        engine = example["launch"](None)
        model, _ = example["load_pretrained"](MODEL, engine)
        return type(engine.offload).__name__, live_bytes() / (4 * model.num_parameters())

    assert spawn(rank, 2) == [("HostOffload", pytest.approx(1 / 2, abs=0.01))] * 2


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(("devices", "ranks"), [(0, 2), (1, 1), (3, 3)])
def test_the_demo_takes_one_rank_for_each_accelerator_or_two_on_the_cpu(devices, ranks, tmp_path):
    simdevice.build()
    install = f"from zcore_zoo import simdevice; simdevice.install(devices=range({devices}));" if devices else ""
    for name, body in {"python": f'exec {sys.executable} -c "{install}$2"', "torchrun": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    done = run(["make", "--silent", "--old-file=.venv/ready", "demo", f"BIN={tmp_path}"], cwd=ROOT)
    assert f"--nproc-per-node {ranks} examples/finetune.py" in done.stdout


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(str(EXAMPLE))["read_text"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_reads_the_same_however_it_was_saved(read_text, tmp_path, encoding):
    (tmp_path / "text").write_text("déjà\nvu\n", encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "déjà\nvu\n"


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), (b"d\xe9j\xe0", r"not UTF-8 text \(byte 1\)")])
def test_a_bad_text_is_named(read_text, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        read_text(tmp_path / "text")
