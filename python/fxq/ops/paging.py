"""Tensors that stay in files. They are ordinary ones, whose memory can be given back after use."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from typing import IO

import torch
from torch import Tensor

from fxq._torch import version_of, without_torch_function
from fxq.errors import FileError
from fxq.ops.native import Mapping, forget_packed

_LEAST_BYTES = 1 << 15  # below which a tensor is not worth a mapping, of which a process has few
_MAPPINGS = weakref.WeakValueDictionary[int, Mapping]()  # by address

Folder = str | os.PathLike[str] | None  # None is the system's, for temporary files


def mapped(file: IO[bytes], offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """The tensor at this place in a file. The file may then be closed or removed, but not cut."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if offset + size > os.fstat(file.fileno()).st_size:
        raise FileError(f"{file.name!r} is truncated. Copy it again.")
    if size < _LEAST_BYTES or offset % dtype.itemsize:
        file.seek(offset)
        return torch.frombuffer(bytearray(file.read(size)), dtype=dtype).view(tuple(shape))
    tensor = torch.frombuffer(mapping := Mapping(file.fileno(), offset, size), dtype=dtype)
    _MAPPINGS[tensor.data_ptr()] = mapping
    return tensor.view(*shape).detach()


def _mapping_of(tensor: Tensor) -> Mapping | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (_MAPPINGS and is_plain and tensor.is_cpu):
        return None
    return _MAPPINGS.get(tensor.untyped_storage().data_ptr())


def is_mapped(tensor: Tensor | None) -> bool:
    return tensor is not None and _mapping_of(tensor) is not None


def release(tensors: Iterable[Tensor | None]) -> None:
    """Frees the memory of those that are mapped. One that has been written to has to keep it."""
    with without_torch_function():  # this may run in the middle of a trace
        for tensor in tensors:
            if tensor is not None and (mapping := _mapping_of(tensor)) and not version_of(tensor):
                mapping.release()
                if tensor.dtype == torch.int8:
                    forget_packed(tensor)


def spilled(tensor: Tensor, folder: Folder = None) -> Tensor:
    """A copy in a file that has no name, and so goes when the copy or the process does."""
    if tensor.nbytes < _LEAST_BYTES or tensor.layout != torch.strided or tensor.is_nested:
        return tensor.detach().to("cpu", copy=True)
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    data = tensor.detach().permute(order).contiguous().cpu()
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(data.view(-1).view(torch.uint8).numpy().data)
            file.flush()
            copy = mapped(file, 0, data.dtype, data.shape)
    except OSError as error:
        where = os.fspath(folder or tempfile.gettempdir())
        raise FileError(
            f"Cannot keep a tensor in {where!r}: {error.strerror}. Make room there"
            + ("." if folder else ", or set TMPDIR to another folder.")
        ) from error
    return copy.permute([order.index(dim) for dim in range(len(order))]).detach()


def read_into_memory(tensors: Iterable[Tensor]) -> None:
    """Has these tensors depend on no file."""
    for tensor in filter(is_mapped, tensors):
        tensor.data = tensor.data.clone()
