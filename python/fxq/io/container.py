"""The file itself: safetensors, with a version, a description and a checksum in its metadata."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fxq.errors import FileError
from fxq.io.drafts import in_utf8, replacing
from fxq.io.values import Entry

FORMAT = 2
MAX_HEADER = 64 << 20  # bytes, most of which are the description
_VERSION, _DESCRIPTION, _CHECKSUM = "fxq.format", "fxq.description", "fxq.sha256"


def _checksum(text: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in tensors:
        dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
        digest.update(f"\n{name} {dtype} {shape}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in the order of a hash table, which differs from run to run."""
    with path.open("rb+") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= length
        file.seek(8)
        file.write(text.ljust(length))


def write(path: str | os.PathLike[str], description: Entry, tensors: dict[str, Tensor]) -> str:
    """Returns the checksum."""
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    metadata = {_VERSION: str(FORMAT), _DESCRIPTION: text}
    metadata[_CHECKSUM] = _checksum(text, sorted(tensors.items()))
    with replacing(path) as draft:
        safetensors.torch.save_file(tensors, draft, metadata)
        check_header(draft, "This model")
        _sort_metadata(draft)
    return metadata[_CHECKSUM]


def check_header(path: Path, subject: str) -> None:
    with path.open("rb") as file:
        start, size = file.read(9), os.fstat(file.fileno()).st_size
    length = int.from_bytes(start[:8], "little")
    if not size:
        raise FileError(f"{subject} is empty.")
    if size > 8 and start.startswith((b"PK", b"\x80")) and start[8:] != b"{":
        raise FileError(f"{subject} looks like the work of torch.save. fxq.load reads no pickles.")
    if size > 8 and start[8:] != b"{":
        raise FileError(f"{subject} is corrupted, or is not a safetensors file.")
    if size > 8 and length > MAX_HEADER:
        raise FileError(
            f"{subject} has a description of {length:,} bytes, and the limit is {MAX_HEADER:,}."
        )
    if size < 8 + max(length, 1):
        raise FileError(f"{subject} is truncated: it ends inside its header. Copy it again.")


def _why_unreadable(path: Path) -> str:
    """Tells a truncated file from a corrupted one, which safetensors does not."""
    with path.open("rb") as file, contextlib.suppress(Exception):
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length)).values()
        end = 8 + length + max(e["data_offsets"][1] for e in entries if "data_offsets" in e)
        if (size := path.stat().st_size) < end:
            return f"is truncated: it has {size:,} of {end:,} bytes"
    return "is corrupted"


def _check_version(metadata: dict[str, str], subject: str) -> None:
    version = metadata.get(_VERSION, "")
    if not metadata.keys() & {_VERSION, _DESCRIPTION, _CHECKSUM}:
        raise FileError(f"{subject} is a safetensors file, but fxq.save did not write it.")
    is_number = version.isascii() and version.isdigit() and len(version) < 10
    if is_number and int(version) > FORMAT:
        raise FileError(
            f"{subject} has format {version}, and this fxq reads up to {FORMAT}. Upgrade fxq."
        )
    if not (is_number and int(version)) or not metadata.keys() >= {_DESCRIPTION, _CHECKSUM}:
        raise FileError(f"{subject} is corrupted: its metadata is incomplete. Copy it again.")


def read(
    path: str | os.PathLike[str], with_tensors: bool = True, wanted: str | None = None
) -> tuple[str, dict[str, Tensor]]:
    """The description, as text, and the tensors. They match the checksum, which is `wanted`."""
    subject, kept = repr(os.fspath(path)), dict[str, Tensor]()

    def each(file: Any) -> Iterator[tuple[str, Tensor]]:
        for name in sorted(file.keys()):
            tensor = file.get_tensor(name)
            if with_tensors:  # a view of the file would change with it
                tensor = kept[name] = tensor.clone()
            yield name, tensor

    try:
        check_header(Path(path), subject)
        with (
            in_utf8(Path(path)) as named,
            safetensors.safe_open(named, "pt") as file,
            torch.device("cpu"),
        ):
            metadata = file.metadata() or {}
            _check_version(metadata, subject)
            checksum = _checksum(metadata[_DESCRIPTION], each(file))
    except OSError as error:
        raise FileError(f"Cannot read {subject}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, RuntimeError, TypeError) as error:
        raise FileError(f"{subject} {_why_unreadable(Path(path))}. Copy it again.") from error
    if checksum != metadata[_CHECKSUM]:
        raise FileError(f"{subject} is corrupted: its checksum does not match. Copy it again.")
    if wanted not in (None, checksum):
        raise FileError(
            f"{subject} is from another save than the first shard. Copy them all again."
        )
    return metadata[_DESCRIPTION], kept
