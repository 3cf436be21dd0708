"""A training job, and the processes that run it for one trainer. They sleep until told to take steps."""

import contextlib
import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import attrs
import from_source
import torch
import torch.distributed as dist
from process import disk_traffic, joint_resident, peak_resident

_LLAMA_KEYS = ["num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"]
_LLAMA_KEYS += ["intermediate_size", "num_key_value_heads"]
_LLAMAS = {"llama": (30, 576, 9, 49152, 1536, 3), "llama-1b": (16, 2048, 32, 128256, 8192, 8)}
"""The shapes of SmolLM2-135M and of Llama 3.2 1B."""
_UNTIED = {"llama-22m": (4, 512, 8, 8192, 1792, 4)}
_PLAIN = {"tiny": (48, 16, 2, 64)} | {name: shape[:4] for name, shape in _LLAMAS.items()}
"""Layers, width, heads and vocabulary."""


@attrs.frozen(kw_only=True)
class Job:
    """A model and its settings, and the trainers that are compared on it."""

    trainers: str = "DDP FSDP2 DeepSpeed zcore"
    """The last is the one that the others are compared with. "zcore@FOLDER" is that of another checkout."""
    shape: str = "gpt2"
    stage: int = 3
    ranks: int = 2
    tokens: int = 128
    shares_batch: bool = False
    """Whether all ranks have the same tokens."""
    micro_batches: int = 1
    device: str = "cpu"
    bf16: bool = False
    device_memory: str | None = None
    """For "zcore-budget"."""
    threads: int = 1
    """Of each rank."""
    warm_up: int = 2
    rounds: int = 3
    steps: int = 1
    """In each round."""


class Ranks(contextlib.ExitStack):
    """Entering starts them and warms them up. A failure is a ChildProcessError with the end of what they printed."""

    def __init__(self, trainer: str, job: Job, deadline: float = math.inf) -> None:
        super().__init__()
        self._trainer, self._job, self._deadline = trainer, job, deadline
        self._processes: list[subprocess.Popen[str]] = []
        self.share = 0
        """The peak of their joint memory, until they were warm."""
        self.figures: dict[str, float] = {}
        """Of the last turn."""

    def __enter__(self) -> Self:
        try:
            self._start()
            self.turn(self._job.warm_up, sampling=True)
        except BaseException:
            self.close()
            raise
        return self

    def turn(self, steps: int, sampling: bool = False) -> float:
        """The median seconds of some steps. Sampling memory slows them."""
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):
                print(steps, file=process.stdin, flush=True)
        while not select.select([self._answers], [], [], 0.02 if sampling else 1)[0]:
            late = time.monotonic() > self._deadline
            if late or any(process.poll() is not None for process in self._processes):
                reason = "It took too long." if late else self._log.read_text()[-3000:]
                raise ChildProcessError(f"{self._trainer} failed:\n{reason}")
            if sampling:
                self.share = max(self.share, joint_resident(process.pid for process in self._processes))
        self.figures = json.loads(self._answers.readline())
        return self.figures["seconds"]

    def _start(self) -> None:
        folder, job = self.enter_context(tempfile.TemporaryDirectory()), self._job
        self._log, (reading, writing) = Path(folder, "log"), os.pipe()
        self._answers, log = self.enter_context(os.fdopen(reading)), self.enter_context(self._log.open("w"))
        self.callback(os.close, writing)
        trainer, _, checkout = self._trainer.partition("@")
        command = [sys.executable, __file__, trainer, json.dumps(attrs.asdict(job)), folder, str(writing)]
        common = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks))
        common |= {"OMP_NUM_THREADS": str(job.threads), "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": folder}
        if checkout:
            common["PYTHONPATH"] = from_source.install(Path(checkout), Path(tempfile.mkdtemp(dir=folder)))
        options: Any = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True, "pass_fds": [writing]}
        for rank in map(str, range(job.ranks)):
            environment = os.environ | common | {"RANK": rank, "LOCAL_RANK": rank}
            self._processes.append(subprocess.Popen(command, env=environment, **options))
        self.callback(self._stop)

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(BrokenPipeError), process:
                pass


def build(shape: str) -> Any:
    if shape.startswith("plain"):
        from plain_model import LanguageModel

        return LanguageModel(*_PLAIN[shape.removeprefix("plain-")])
    import transformers

    if sizes_of_llama := (_LLAMAS | _UNTIED).get(shape):
        config: Any = dict(zip(_LLAMA_KEYS, sizes_of_llama, strict=True))
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(use_cache=False, tie_word_embeddings=shape in _LLAMAS, **config)
        )
    sizes = {"n_layer": 48, "n_embd": 16, "n_head": 2, "vocab_size": 64} if shape == "tiny" else {}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))


def run_rank(name: str, job: Job, folder: str, answers: int) -> None:
    from trainers import TRAINERS, Setup

    if job.device == "sim":
        from zcore_zoo import simdevice

        simdevice.install()
    device, rank = torch.device(job.device), int(os.environ["RANK"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    backend = backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=job.ranks)
    torch.manual_seed(0)
    with device:  # which is much faster than the host at drawing a large model's weights
        model = build(job.shape).cpu()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    setup = Setup(stage=job.stage, device=device, bf16=job.bf16, device_memory=job.device_memory)
    vocabulary, trainer = model.config.vocab_size, TRAINERS[name](model, setup)
    torch.manual_seed(1 if job.shares_batch else 1 + rank)

    def from_all(*numbers: int) -> torch.Tensor:
        rows = [torch.empty(len(numbers), dtype=torch.int64) for _ in range(job.ranks)]
        dist.all_gather(rows, torch.tensor(numbers))
        return torch.stack(rows)

    def step() -> tuple[float, float]:
        batches = list(map(trainer.inputs, torch.randint(vocabulary, (job.micro_batches, 1, job.tokens)).to(device)))
        from_all(0)
        start = time.perf_counter()
        for index, inputs in enumerate(batches, 1):
            with trainer.micro_batch(index == len(batches)):
                with trainer.forward():
                    loss = trainer.loss(trainer.model, inputs)
                trainer.backward(loss / len(batches))
        trainer.step()
        trainer.model.zero_grad()
        value = loss.item()  # on an accelerator, this waits for the step
        from_all(0)
        return time.perf_counter() - start, value

    for steps in map(int, sys.stdin):
        before = from_all(*disk_traffic()).sum(0)
        seconds, losses = zip(*(step() for _ in range(steps)), strict=True)
        read, written = ((from_all(*disk_traffic()).sum(0) - before) / steps).tolist()
        peak = from_all(peak_resident() if device.type == "cpu" else torch.accelerator.max_memory_allocated()).max()
        figures = {"seconds": statistics.median(seconds), "loss": losses[-1], "peak": peak.item()}
        if rank == 0:
            os.write(answers, f"{json.dumps(figures | {'read': read, 'written': written})}\n".encode())


if __name__ == "__main__":
    run_rank(sys.argv[1], Job(**json.loads(sys.argv[2])), sys.argv[3], int(sys.argv[4]))
