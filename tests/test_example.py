"""examples/finetune.py, run as a user runs it."""

import runpy
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from support import ROOT, run, torchrun
from zcore_zoo import spawn

EXAMPLE = ROOT / "examples" / "finetune.py"
MODEL = "distilbert/distilgpt2"


def plain_losses(text, steps, batch, length):
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL).encode(text, verbose=False))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    optimizer, sampler = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length + 1, (batch,), generator=sampler)
        inputs = torch.stack([tokens[start : start + length] for start in starts])
        loss = model(input_ids=inputs, labels=inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def test_distilgpt2_on_two_ranks_follows_one_plain_process(tmp_path):
    try:
        transformers.AutoConfig.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    text = topics["assignment"][:3000]
    (tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    (expected,) = spawn(lambda: list(plain_losses(text, steps=20, batch=2, length=32)), 1, timeout=600)
    options = ["--model", MODEL, "--text", tmp_path / "text.txt", "--settings", ROOT / "examples" / "zcore.toml"]
    options += ["--steps", 20, "--batch", 2, "--length", 32, "--no-dropout", "--losses", tmp_path / "losses"]
    done = run(torchrun(EXAMPLE, *options))
    losses = list(map(float, (tmp_path / "losses").read_text().split()))
    assert losses == pytest.approx(expected, abs=1e-3)
    assert sum(losses[-5:]) < sum(losses[:5])
    assert "tokens/s" in done.stderr and "A sample" in done.stdout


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
