"""A model in several files. The first has the description, and the checksums of the others."""

import json
import re
from pathlib import Path

from torch import Tensor

from fxq.errors import FileError
from fxq.io import container
from fxq.io.shards import files_in, within, write_index
from fxq.io.values import Entry
from fxq.ops.paging import release

INDEX = "fxq.safetensors.index.json"
_SHARD = re.compile(r"fxq-\d{5}-of-\d{5}\.safetensors")


def write(folder: Path, description: Entry, tensors: dict[str, Tensor], shard_size: int) -> None:
    groups = list(within(shard_size, ((name, tensor.nbytes) for name, tensor in tensors.items())))
    files = {f"fxq-{i:05}-of-{len(groups):05}.safetensors": g for i, g in enumerate(groups, 1)}
    first, checksums = next(iter(files)), dict[str, str]()
    for file in reversed(files):
        own = {name: tensors[name] for name in files[file]}
        head = {**description, "shards": checksums} if file == first else {}
        checksums[file] = container.write(folder / file, head, own)
        release(own.values())
    places = {name: file for file, names in files.items() for name in names}
    write_index(folder / INDEX, places, sum(tensor.nbytes for tensor in tensors.values()))
    for old in [path for path in folder.iterdir() if _SHARD.fullmatch(path.name)]:
        if old.name not in files:
            old.unlink()


def read(path: Path, with_tensors: bool = True) -> tuple[str, dict[str, Tensor]]:
    """Reads a folder, or one file, as `container.read` does."""
    is_folder = (path / INDEX).exists()
    first, *others = files_in(path / INDEX) if is_folder else [path]
    text, tensors = container.read(first, with_tensors)
    checksums = json.loads(text).get("shards", {}) if is_folder or '"shards":' in text else {}
    if text == "{}" or checksums.keys() != {other.name for other in others}:
        raise FileError(
            f"{str(first)!r} is only a part of a model. Load the folder that has all of it."
        )
    for other in others:
        tensors |= container.read(other, with_tensors, checksums[other.name])[1]
    return text, tensors
