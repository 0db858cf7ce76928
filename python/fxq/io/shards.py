"""Finds where a safetensors file keeps each tensor, so that one can be mapped without the rest.

The library maps a whole file at once, which the system refuses for one that is larger than memory.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from fxq.errors import FileError
from fxq.io.container import check_header
from fxq.io.drafts import replacing
from fxq.ops.paging import Region, mapped

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def region(self) -> Region:
        return Region(self.offset, self.dtype, self.shape)

    @property
    def nbytes(self) -> int:
        return self.region.nbytes

    def mapped(self) -> Tensor:
        with self.path.open("rb") as file:
            return mapped(file, [self.region])[0]

    def __getitem__(self, index: object) -> Tensor:
        """As a slice of the library's is read."""
        return self.mapped()[index]  # type: ignore[index]


def stored_in(path: Path) -> dict[str, StoredTensor]:
    subject = repr(str(path))
    try:
        check_header(path, subject)
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        end = start + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if (size := path.stat().st_size) < end:
            raise FileError(
                f"{subject} is truncated: it has {size:,} of {end:,} bytes. Copy it again."
            )
        if others := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
            raise FileError(
                f"{subject} has tensors of type {min(others)}, which fxq does not read."
            )
        return {
            name: StoredTensor(
                path, start + e["data_offsets"][0], _DTYPES[e["dtype"]], (*e["shape"],)
            )
            for name, e in header.items()
        }
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {subject}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError) as error:
        raise FileError(f"{subject} is corrupted. Copy it again.") from error


def within(most: int, sized: Iterable[tuple[_Item, int]]) -> Iterator[list[_Item]]:
    """Groups items in their order, each group up to this size or else a single item."""
    group, total = list[_Item](), 0
    for item, size in sized:
        if group and total + size > most:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def files_in(index: Path) -> list[Path]:
    """The shards that an index names, all of which are there."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [index.parent / name for name in names if Path(name).name == name]
    except OSError as error:
        raise FileError(f"Cannot read {str(index)!r}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileError(f"{str(index)!r} is corrupted. Copy it again.") from error
    if len(paths) < len(names) or not paths:
        raise FileError(f"{str(index)!r} must name shards that are beside it.")
    for path in (path for path in paths if not path.is_file()):
        raise FileError(f"The shard {str(path)!r} is missing. Copy or download it again.")
    return paths


def write_index(index: Path, files: dict[str, str], size: int) -> None:
    """`files` has the shard of each tensor."""
    write_json(index, {"metadata": {"total_size": size}, "weight_map": files})


def write_json(path: Path, value: object) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")
