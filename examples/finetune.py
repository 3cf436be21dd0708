"""Train a language model on a text file with zcore. Also needs: pip install transformers tqdm

python finetune.py                               # a small model on Python's own manual; no download
torchrun --nproc-per-node 2 finetune.py --model distilbert/distilgpt2 --text book.txt --settings zcore.toml
"""

import argparse
import codecs
import collections
import importlib.util
import re
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import zcore

VOCABULARY = 3072  # of the small model
WORD = re.compile(r' ?"[^" ]+"| ?\w+| +|.', re.DOTALL)  # a quoted name, a word, an indentation or a character


class WordTokenizer:
    """A token for each of these words, with its leading space. All other text is spelt in bytes."""

    def __init__(self, words: list[str]) -> None:
        self.pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        self._tokens = {word: [token] for token, word in enumerate(words, 256)}

    def encode(self, text: str, verbose: bool) -> list[int]:
        return [token for word in WORD.findall(text) for token in self._tokens.get(word) or word.encode()]

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


def commonest_words(text: str) -> list[str]:
    counts = collections.Counter(word for word in WORD.findall(text) if len(word) > 1)
    return [word for word, _ in counts.most_common(VOCABULARY - 256)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", help="a Hugging Face name or folder (default: a small new GPT-2 over the text's words)"
    )
    parser.add_argument("--text", type=Path, help="a text file (default: Python's own manual)")
    parser.add_argument("--settings", type=Path, help="a TOML file of zcore settings (default: Adam on the host)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, help="sequences in a step, over all ranks (default: 8, or one for each)")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="default: 5e-5 with --model, else 2e-3")
    parser.add_argument("--no-dropout", action="store_true")
    parser.add_argument("--losses", type=Path, help="write each step's loss to this file")
    parser.add_argument(
        "--output", type=Path, help="a checkpoint folder. If it holds one, training goes on, at its --lr."
    )
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS", help="and at the end")
    options = parser.parse_args()
    if min(options.steps, options.save_every, 1 if options.batch is None else options.batch) < 1 or options.length < 2:
        parser.error("--steps, --batch and --save-every must be at least 1, and --length at least 2")
    return options


def read_text(path: Path | None) -> str:
    if path is None:
        paragraphs = "\n\n".join(topics.values()).split("\n\n")  # its prose, without headings, tables and code
        return "\n".join(" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    try:
        wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return path.read_text("utf-16" if wide else "utf-8-sig")  # this also turns CRLF into LF
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.")


def launch(settings: Path | None) -> zcore.Engine:
    """Without a file, Adam runs on zcore-optim-nvme's native kernel if that is installed."""
    if settings is None and "host" in zcore.installed("offload"):
        return zcore.launch(offload="host")
    return zcore.launch(settings)


def build_small(words: list[str], engine: zcore.Engine, length: int) -> tuple[Any, Any]:
    tokenizer = WordTokenizer(words)
    sizes: Any = {"n_positions": max(length, 128), "n_embd": 128, "n_layer": 3, "n_head": 4, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=len(tokenizer.pieces), bos_token_id=0, eos_token_id=0, **sizes)
    with engine.init():
        return transformers.GPT2LMHeadModel(config), tokenizer


def load_pretrained(name: str, engine: zcore.Engine) -> tuple[Any, Any]:
    """With zcore-transformers, each weight is sharded as it is read, so that no rank holds the whole model."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        if importlib.util.find_spec("zcore_transformers") is None:
            return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokenizer
        from zcore_transformers import from_pretrained

        return from_pretrained(engine, transformers.AutoModelForCausalLM, name, dtype=torch.float32), tokenizer
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load the model {name}: {error}")


def peak_memory(device: torch.device) -> str:
    if device.type != "cpu":
        return f"{torch.accelerator.max_memory_allocated() / 1e9:.2f}GB"
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f}GB"


def main(options: argparse.Namespace, engine: zcore.Engine) -> None:
    text = read_text(options.text)
    options.output = options.output and zcore.local_path("--output", options.output)
    options.batch = options.batch or max(8, engine.data_size)
    run: dict[str, Any] = {"losses": [], "words": [] if options.model else commonest_words(text)}
    resuming = options.output and (options.output / "manifest.json").exists()
    if resuming:
        engine.load(options.output, run=run)  # first, for the words that the small model was made with
    torch.manual_seed(0)
    if options.model:
        model, tokenizer = load_pretrained(options.model, engine)
    else:
        model, tokenizer = build_small(run.get("words", []), engine, options.length)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < options.length:
        sys.exit(f"The text has {len(tokens)} tokens, fewer than --length {options.length}. Use a longer text.")
    if options.length > (longest := getattr(model.config, "max_position_embeddings", options.length)):
        sys.exit(f"--length {options.length} is more than the model's {longest} positions.")
    if options.batch < engine.data_size:
        sys.exit(f"--batch {options.batch} leaves some of the {engine.world_size} ranks with nothing. Raise it.")

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr or (5e-5 if options.model else 2e-3))
    model, optimizer = engine.prepare(model, optimizer)
    model.train(not options.no_dropout)
    torch.manual_seed(1 + engine.data_rank)  # each share of the batch has its own dropout
    sampler = torch.Generator().manual_seed(0)  # all draw the same global batch, and each takes its share
    windows = tokens.unfold(0, options.length, 1)
    if resuming:
        engine.load(options.output, model=model, optimizer=optimizer, run=run)
        sampler.set_state(run["sampler"])
        if engine.rank == 0:
            print(f"Resuming from {options.output} after step {len(run['losses'])}.", flush=True)
    elif options.output and any(
        not each.name.startswith(("zcore-", "lost+found")) for each in options.output.glob("*")
    ):
        sys.exit(f"--output {options.output} holds files that are not a checkpoint. Give a new folder.")
    losses = run["losses"]

    done = len(losses)
    stopping = options.output and engine.stop_requested()  # from this call on, SIGTERM is caught
    progress = tqdm(range(done + 1, options.steps + 1), initial=done, total=options.steps, disable=engine.rank != 0)
    for step in progress:
        start = time.perf_counter()
        chosen = torch.randint(len(windows), (options.batch,), generator=sampler)
        batch = windows[chosen[engine.data_rank :: engine.data_size]].to(engine.device)
        share = len(batch) * engine.data_size / options.batch  # 1, if the batch divides evenly
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss * share
        engine.backward(loss)
        engine.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach().float()
        dist.all_reduce(total)
        losses.append(total.item() / engine.world_size)
        speed = options.batch * options.length / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:.0f} tokens/s, {peak_memory(engine.device)}", False)
        stopping = options.output and engine.stop_requested()
        if options.output and (step % options.save_every == 0 or step == options.steps or stopping):
            run["sampler"] = sampler.get_state()
            saved = engine.start_save(options.output, model=model, optimizer=optimizer, run=run)
            if step == options.steps or stopping:
                saved.result()
        if stopping:
            break

    if stopping:
        if engine.rank == 0:
            print(f"Stopped by a signal, and saved step {len(losses)}. The same command goes on from there.")
        return
    if engine.rank == 0:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. A sample:\n")
        if options.losses:
            options.losses.write_text("".join(f"{value:.6f}\n" for value in losses))
    if engine.data_rank == 0:  # rank 0, and any ranks that share its batch
        prompt = tokens[None, :8].to(engine.device)
        with engine.gathered(model.eval()):
            sample = model.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=100, do_sample=True, top_k=5
            )
    if engine.rank == 0:
        print(tokenizer.decode(sample[0].tolist()).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
        if len(losses) > done:
            print(f"\n{engine.report()}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    arguments = parse_arguments()
    try:
        with launch(arguments.settings) as launched:
            main(arguments, launched)
    except zcore.ZcoreError as failure:
        sys.exit(f"zcore: {failure}")
