"""A checkpoint's manifest: writing it, and reading it without trusting it."""

import contextlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from zcore import Encoding, ZcoreError, format_size
from zcore._builtin.checkpoints.places import Place
from zcore._builtin.checkpoints.tensorfile import dtype_named

NAME = "manifest.json"
FORMAT, VERSION = "zcore checkpoint", 4  # a save states the oldest version that can hold it
ENGINE = "zcore-engine"  # the object that holds the engine's own state. No user's name has a hyphen.
LIMIT = 64_000_000
_LARGEST_BLOCK = 1 << 16


class Damaged(ZcoreError):
    """A checkpoint is not whole, as opposed to being out of reach or of another model."""


def dumps(content: Mapping[str, Any]) -> str:
    content = {"format": FORMAT, **content}
    text = json.dumps(content | {"crc32": checksum(content)})
    if len(text) > LIMIT:
        raise ZcoreError(f"The manifest would have {len(text)} bytes, above the limit of {format_size(LIMIT)}.")
    return text


def parse(folder: Place) -> dict[str, Any]:
    """The manifest of any version, unchecked."""
    path = folder / NAME
    with reading(folder):
        if (size := path.size()) is None:
            is_folder = folder.names() is not None
            problem = f"has no {NAME}" if is_folder else "is not a folder" if folder.exists() else "does not exist"
            raise Damaged(f"{folder} is not a checkpoint: it {problem}.")
        if size > LIMIT:
            raise Damaged(f"{path} has {size} bytes, above the limit of {format_size(LIMIT)} for a manifest.")
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise Damaged(f"{path} is truncated or altered: it is not JSON ({error}).") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Damaged(f"{folder} is not a checkpoint: its {NAME} is not zcore's.")
    return content


def read(folder: Place) -> dict[str, Any]:
    content, path = parse(folder), folder / NAME
    if content.get("version") not in range(1, VERSION + 1):
        raise ZcoreError(
            f"{path} has format version {content.get('version')!r}, but this zcore reads up to version {VERSION}. "
            "A newer format needs a newer zcore-kernel."
        )
    with reading(folder):
        for name, entry in content["objects"].items():
            _check_object(folder, name, entry, content["ranks"])
        if content["crc32"] != checksum({key: value for key, value in content.items() if key != "crc32"}):
            raise Damaged(f"{path} has been altered: its checksum does not match.")
    return content


@contextlib.contextmanager
def reading(folder: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ZcoreError(f"The checkpoint {folder} cannot be read: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise Damaged(f"The checkpoint {folder} is damaged or altered: {error!r}.") from error


def files_of(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """All of an object's, those of frozen weights too."""
    return [*entry["files"], *(file["frozen"] for file in entry["files"] if "frozen" in file)]


def size_of(tensor: Mapping[str, Any]) -> int:
    """Without the scales of an encoded one."""
    if not all(type(size) is int and 0 <= size < 1 << 62 for size in tensor["shape"]) or len(tensor["shape"]) > 64:
        raise ValueError(f"{tensor['shape']} is no shape")
    return math.prod(tensor["shape"]) * (1 if "encoding" in tensor else dtype_named(tensor["dtype"]).itemsize)


def encoding_of(entry: Mapping[str, Any], tensor: Mapping[str, Any]) -> Encoding | None:
    if "encoding" not in tensor:
        return None
    stated = entry["encodings"][tensor["encoding"]]
    if type(stated["block"]) is not int or not 0 < stated["block"] <= _LARGEST_BLOCK or len(stated["table"]) != 256:
        raise ValueError(f"an encoding has blocks of {stated['block']} and {len(stated['table'])} values")
    return Encoding(block=stated["block"], table=tuple(map(float, stated["table"])))


def _check_object(folder: Place, name: str, entry: Mapping[str, Any], ranks: int) -> None:
    if len(entry["files"]) != ranks or ranks < 1:
        raise ValueError(f"{name} has {len(entry['files'])} files for {ranks} ranks")
    for file in files_of(entry):
        relative = PurePosixPath(file["path"])
        if ".." in relative.parts or relative.is_absolute():
            raise Damaged(f"{folder / NAME} points outside its folder, to {file['path']}.")
    for spread in entry["spreads"]:
        holders, parts = spread["ranks"], spread["parts"]
        if not holders or parts < 1 or len(holders) % parts or not set(holders) <= set(range(ranks)):
            raise ValueError(f"{name} is spread over {spread}")
    claimed, held = sum(map(size_of, entry["tensors"].values())), sum(file["bytes"] for file in files_of(entry))
    if claimed > held:
        raise Damaged(f"{folder / NAME} claims {claimed} bytes of tensors for {name}, but its files hold {held}.")


def checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
