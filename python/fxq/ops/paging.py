"""Tensors that stay in files. They are ordinary ones, whose memory can be given back after use."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import IO, NamedTuple

import torch
from torch import Tensor

from fxq._torch import version_of, without_torch_function
from fxq.errors import FileError
from fxq.ops.native import Mapping, forget_packed

_LEAST_BYTES = 1 << 15  # below which a tensor is not worth a mapping, of which a process has few
_ALIGNMENT = 64
_MAPPINGS = weakref.WeakValueDictionary[int, Mapping]()  # by address

Keep = Callable[[list[Tensor]], list[Tensor]]  # moves tensors to where they are to stay
Folder = str | os.PathLike[str] | None  # None is the system's, for temporary files


class Region(NamedTuple):
    """Where a file has a tensor."""

    offset: int
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def mapped(file: IO[bytes], regions: Sequence[Region]) -> list[Tensor]:
    """These tensors, in one mapping. The file may then be closed or removed, but not cut."""
    start = min((region.offset for region in regions), default=0)
    end = max((region.offset + region.nbytes for region in regions), default=0)
    if end > os.fstat(file.fileno()).st_size:
        raise FileError(f"{file.name!r} is truncated. Copy it again.")
    mapping = Mapping(file.fileno(), start, end - start) if end - start >= _LEAST_BYTES else None

    def tensor_in(region: Region) -> Tensor:
        if not (count := math.prod(region.shape)):
            return torch.empty(0, dtype=region.dtype, device="cpu")
        if mapping is None or region.nbytes < _LEAST_BYTES or region.offset % region.dtype.itemsize:
            file.seek(region.offset)
            return torch.frombuffer(bytearray(file.read(region.nbytes)), dtype=region.dtype)
        tensor = torch.frombuffer(
            mapping, dtype=region.dtype, count=count, offset=region.offset - start
        )
        _MAPPINGS[tensor.data_ptr()] = mapping
        return tensor

    with torch.inference_mode(False):  # whose tensors do not count writes
        return [tensor_in(region).view(tuple(region.shape)).detach() for region in regions]


def _mapping_of(tensor: Tensor) -> Mapping | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (_MAPPINGS and is_plain and tensor.is_cpu):
        return None
    return _MAPPINGS.get(tensor.untyped_storage().data_ptr())


def is_mapped(tensor: Tensor | None) -> bool:
    return tensor is not None and _mapping_of(tensor) is not None


def release(tensors: Iterable[Tensor | None]) -> None:
    """Frees the memory of those that are mapped. One that has been written to has to keep it.

    A write through `.data` leaves no trace and is lost, as it is in a model that is offloaded.
    """
    with without_torch_function():  # this may run in the middle of a trace
        for tensor in tensors:
            if tensor is not None and (mapping := _mapping_of(tensor)) and not version_of(tensor):
                mapping.release()
                if tensor.dtype == torch.int8:
                    forget_packed(tensor)


def _written(tensors: list[Tensor], folder: Folder) -> list[Tensor]:
    orders = [sorted(range(t.dim()), key=t.stride().__getitem__, reverse=True) for t in tensors]
    regions = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor, order in zip(tensors, orders, strict=True):
            data = tensor.detach().permute(order).contiguous().cpu()
            file.write(bytes(-file.tell() % _ALIGNMENT))
            regions.append(Region(file.tell(), data.dtype, data.shape))
            file.write(data.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        pairs = zip(mapped(file, regions), orders, strict=True)
    return [t.permute([order.index(d) for d in range(len(order))]).detach() for t, order in pairs]


def on_disk(tensors: Sequence[Tensor], folder: Folder = None) -> list[Tensor]:
    """Moves the large ones to a file that has no name, and so goes when they or the process do."""
    dense = (t for t in tensors if t.layout == torch.strided and not t.is_nested)
    large = [tensor for tensor in dense if tensor.nbytes >= _LEAST_BYTES and not is_mapped(tensor)]
    try:
        moved = dict(zip(large, _written(large, folder), strict=True)) if large else {}
    except OSError as error:
        where = os.fspath(folder or tempfile.gettempdir())
        raise FileError(
            f"Cannot keep a tensor in {where!r}: {error.strerror}. Make room there"
            + ("." if folder else ", or set TMPDIR to another folder.")
        ) from error
    return [moved.get(tensor, tensor) for tensor in tensors]


def spilled(tensor: Tensor, folder: Folder = None) -> Tensor:
    """The tensor on disk, or on the CPU if it is small."""
    return on_disk([tensor], folder)[0].cpu()


def read_into_memory(tensors: Iterable[Tensor]) -> None:
    """Has these tensors depend on no file."""
    for tensor in filter(is_mapped, tensors):
        tensor.data = tensor.data.clone()
