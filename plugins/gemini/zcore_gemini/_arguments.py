"""What `zcore trace` and `zcore plan` both take."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import zcore


def add_model_arguments(parser: argparse.ArgumentParser, *further_precisions: str) -> None:
    parser.add_argument("model", help="a zoo name, file.py:function, or a transformers name, config file or folder")
    parser.add_argument("--batch", type=count("--batch"), help="samples in one forward pass on one rank")
    parser.add_argument("--sequence", type=count("--sequence"), help="tokens in a sample")
    precisions = ["fp32", "bf16", "fp16", *further_precisions]
    parser.add_argument("--precision", type=str.lower, choices=precisions, default="fp32")


def count(option: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise zcore.ZcoreError(f"{option} {text} is not valid. Give a whole number, 1 or more.")
        return int(text)

    return parse


def writable(path: Path) -> Path:
    """Checked before the work, which may take a while."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise zcore.ZcoreError(f"{path} cannot be written. Name a file in a folder that exists and is writable.")
    return path
