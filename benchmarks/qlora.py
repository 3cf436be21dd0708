"""QLoRA on CPU ranks: a real model beside its unsharded run, and a large one inside a small budget.

Files go to the temporary folder, which TMPDIR sets. The large model takes 6.4 GB there.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from process import peak_resident
from safetensors.torch import save_file

import zcore
import zcore_transformers
from zcore_zoo import spawn

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llama-3.2-3B's sizes
LARGE: dict[str, Any] = {"vocab_size": 128256, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
LARGE |= {"num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False}


def qlora(name: str, dtype: torch.dtype, engine: zcore.Engine | None = None) -> Any:
    """NF4 with double quantization, and an adapter of rank 8 on every linear layer."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    cls, options = transformers.AutoModelForCausalLM, {"quantization_config": config, "dtype": dtype}
    if engine is None:
        model = cls.from_pretrained(name, **options)
    else:
        model = zcore_transformers.from_pretrained(engine, cls, name, **options)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()


def step(model: Any, optimizer: torch.optim.Optimizer, seeds: Sequence[int], length: int) -> list[float]:
    """On one batch for each seed."""
    losses = []
    for seed in seeds:
        tokens = torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(seed))
        loss = model(tokens, labels=tokens).loss
        (loss / len(seeds)).backward()
        losses.append(loss.item())
    optimizer.step()
    optimizer.zero_grad()
    return losses


def beside_unsharded() -> None:
    def run(engine: zcore.Engine | None, ranks: Sequence[int]) -> tuple[Any, torch.Tensor]:
        model = qlora(PRETRAINED, torch.float32, engine)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        if engine is not None:
            engine.prepare(model, optimizer)
        return model, torch.tensor([step(model, optimizer, [2 * n + rank for rank in ranks], 64) for n in range(3)])

    def rank(rank: int) -> str:
        engine = zcore.launch(device="cpu")
        (model, losses), (plain, expected) = run(engine, [rank]), run(None, [0, 1])
        held = engine.report()["memory"]["host"]["weights"]
        tensors = {tensor.data_ptr(): tensor for key, tensor in plain.state_dict().items() if "quant_" not in key}
        whole = sum(tensor.nbytes for tensor in tensors.values())
        ours, theirs = (peft.get_peft_model_state_dict(each) for each in (model, plain))
        adapter = max((ours[key] - theirs[key]).abs().max().item() for key in theirs)
        loss = (losses[:, 0] / expected[:, rank] - 1).abs().max().item()
        return f"  holds {held / 1e6:.1f} of {whole / 1e6:.1f} MB; losses within {loss:.0e}, the adapter {adapter:.0e}"

    print("SmolLM2-135M on 2 ranks, after 3 steps", flush=True)
    print("\n".join(spawn(rank, 2, timeout=1800)))


def write_large(folder: Path) -> None:
    """Random weights in bf16, with a file for each layer."""
    config = transformers.LlamaConfig(**LARGE)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    files = {name: ".".join(name.split(".")[:3]) + ".safetensors" for name in shapes}
    for file in dict.fromkeys(files.values()):
        tensors = {name: torch.ones(shapes[name], dtype=torch.bfloat16) for name in shapes if files[name] == file}
        for tensor in tensors.values():
            if tensor.dim() == 2:
                tensor.uniform_(-0.03, 0.03)
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    print(f"A Llama of {model.num_parameters() / 1e9:.1f}B parameters, in 4 bits", flush=True)


def train_large(folder: str) -> None:
    start = time.perf_counter()

    def tell(what: str) -> None:
        print(
            f"  {what} after {time.perf_counter() - start:.0f} s; peak RSS {peak_resident() / 1e9:.3f} GB", flush=True
        )

    engine = zcore.launch(device="cpu", placement="auto", offload="nvme", host_memory="2GB")
    model = qlora(folder, torch.bfloat16, engine)
    tell("loaded")
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for _ in range(3):
        tell(f"loss {step(model, optimizer, [0], 16)[0]:.4f}")


def in_a_budget() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_large(Path(folder))
        subprocess.run([sys.executable, __file__, "--train", folder], check=True)  # whose peak is its own


PARTS = {"unsharded": beside_unsharded, "budget": in_a_budget}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--train", metavar="FOLDER", help="only train this model in the budget")
    arguments = parser.parse_args()
    if arguments.train:
        train_large(arguments.train)
    else:
        for part in arguments.parts:
            PARTS[part]()


if __name__ == "__main__":
    main()
