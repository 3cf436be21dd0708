"""TRL under `zcore run`, beside the same command under torchrun: GRPO's time, and SFT's memory.

Both parts download SmolLM2-135M-Instruct.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers

import zcore

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NARROW = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 4, "head_dim": 16}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2}

# It runs one of TRL's scripts as `-m` would, and notes the time at each update and the peak memory at the end.
WATCHED = """
import json, os, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook
from process import peak_resident

times = []
register_optimizer_step_post_hook(lambda *_: times.append(time.perf_counter()))
_, report, module, *sys.argv[1:] = sys.argv
runpy.run_module(module, run_name="__main__", alter_sys=True)
if os.environ["RANK"] == "0":
    with open(report, "w") as file:
        json.dump({"times": times, "peak": peak_resident()}, file)
"""


def launch(folder: Path, ranks: int, settings: str | None, *command: object) -> dict[str, Any]:
    """With no settings it is torchrun. The result has the times of the updates, the peak memory and the losses."""
    (folder / "watched.py").write_text(WATCHED)
    (folder / "zcore.toml").write_text(settings or "")
    launcher = ["torch.distributed.run"] if settings is None else ["zcore", "run", "--settings", "zcore.toml"]
    launcher += ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "watched.py", "report.json"]
    options = ["--output_dir", "out", "--use_cpu", "--bf16", "false", "--logging_steps", "1", "--save_strategy", "no"]
    threads = max((os.cpu_count() or 1) // ranks, 1)
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_TELEMETRY": "1"}
    env["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parent), str(folder), *filter(None, [env.get("PYTHONPATH")])]
    )
    arguments = [sys.executable, "-m", *launcher, *map(str, command), *options]
    done = subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    losses = [
        float(line.split("'loss': '")[1].split("'")[0]) for line in done.stdout.splitlines() if "'loss': '" in line
    ]
    return json.loads((folder / "report.json").read_text()) | {"losses": losses}


def save_texts(folder: Path, column: str, words: int) -> Path:
    chance, known = random.Random(0), ["the", "a", "model", "rank", "trains", "on", "long", "text", "and", "fits"]
    rows = [{column: " ".join(chance.choices(known, k=words))} for _ in range(64)]
    folder.mkdir()
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def grpo(folder: Path, rounds: int) -> None:
    config = transformers.AutoConfig.from_pretrained(MODEL, **NARROW)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "narrow")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "narrow")
    (folder / "rewards.py").write_text("def length(completions, **_): return [float(len(c)) for c in completions]")
    command = ["trl.scripts.grpo", "--dataset_name", save_texts(folder / "prompts", "prompt", 16)]
    command += ["--reward_funcs", "rewards.length", "--per_device_train_batch_size", "4", "--num_generations", "4"]
    command += ["--max_completion_length", "64", "--generation_kwargs", '{"min_new_tokens": 64}']
    print("| Model | DDP, s per step | zcore | Time over DDP's, in each round |\n|---|---|---|---|")
    for name, steps in ((folder / "narrow", 8), (MODEL, 3)):
        seconds: dict[str | None, list[float]] = {None: [], "stage = 3": []}
        for _ in range(rounds):
            for settings, found in seconds.items():
                times = launch(folder, 2, settings, *command, "--model_name_or_path", name, "--max_steps", steps)[
                    "times"
                ]
                found.append((times[-1] - times[0]) / (steps - 1))
        stock, ours = seconds.values()
        ratios = ", ".join(f"{mine / theirs:.2f}" for mine, theirs in zip(ours, stock, strict=True))
        print(f"| {Path(name).name} | {statistics.median(stock):.2f} | {statistics.median(ours):.2f} | {ratios} |")


def sft(folder: Path, rounds: int) -> None:
    command: list[object] = ["trl.scripts.sft", "--model_name_or_path", MODEL, "--max_length", "2048"]
    command += ["--dataset_name", save_texts(folder / "texts", "text", 2100)]
    command += ["--max_steps", "3", "--per_device_train_batch_size", "1"]
    stock = launch(folder, 1, None, *command)
    budget = stock["peak"] // 3
    print(f"Stock: {zcore.format_size(stock['peak'])} at most, losses {stock['losses']}", flush=True)
    settings = f'placement = "auto"\nhost_memory = {budget}\noffload = {{name = "nvme", dir = "{folder}"}}'
    ours = launch(folder, 1, settings, *command)
    slower = (ours["times"][-1] - ours["times"][0]) / (stock["times"][-1] - stock["times"][0])
    print(f"In {zcore.format_size(budget)}: {zcore.format_size(ours['peak'])} at most, losses {ours['losses']}")
    print(f"A step takes {slower:.2f} times as long.")


def main() -> None:
    parts = {"grpo": grpo, "sft": sft}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="of GRPO, in which the two take turns")
    parser.add_argument("--dir", help="a folder on the disk that is to be used")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            parts[part](Path(folder).resolve(), arguments.rounds)


if __name__ == "__main__":
    main()
