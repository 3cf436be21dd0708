"""Small local models and data sets, for the tests of front ends."""

import json
import os
import random
import sys

import torch

from support import ROOT, run, torchrun

WORDS = [f"w{index}" for index in range(57)]
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
_CACHE = {"HF_DATASETS_CACHE": "datasets-cache"}  # in the folder that a command runs in


def let_the_stock_trainer_resume():
    """Call it in a rank. On several CPU ranks, transformers 5.17 loads optimizer.pt to "cpu:0", which torch refuses."""
    torch.serialization.register_package(11, lambda storage: None, lambda each, to: each if to == "cpu:0" else None)


def save_tokenizer(folder):
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)


def save_model(folder, kind="LlamaForCausalLM", **options):
    """With its tokenizer. Returns the folder's name."""
    import transformers

    cls = getattr(transformers, kind)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS) + 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    cls(cls.config_class(**sizes | tokens | {"initializer_range": 0.2} | options)).save_pretrained(folder)
    save_tokenizer(folder)
    return str(folder)


def rows(*columns, count=32):
    chance = random.Random(0)

    def sentence():
        return " " + " ".join(chance.choices(WORDS, k=chance.randint(3, 7)))

    return [{column: sentence() for column in columns} for _ in range(count)]


def save_rows(folder, *columns):
    folder.mkdir()
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows(*columns))))
    return str(folder)


def stock_run(*arguments, **options):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests/stock_site"), os.environ.get("PYTHONPATH")]))
    return run(torchrun(*arguments), env=_CACHE | QUIET | {"PYTHONPATH": path}, **options)


def zcore_run(*arguments, ranks=2, env=None, **options):
    launcher = [sys.executable, "-m", "zcore", "run", "--standalone", "--local-addr=127.0.0.1"]
    return run([*launcher, f"--nproc-per-node={ranks}", *arguments], env=_CACHE | QUIET | (env or {}), **options)
