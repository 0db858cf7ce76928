"""Marks the modules that a file may name. Their names and options are part of the file format."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

Class = TypeVar("Class", bound=type[nn.Module])
SAVED: dict[type[nn.Module], list[str]] = {}
WRITES_FLOAT = "float_dtype reorders dim_order"
HAS_WEIGHT = f"{WRITES_FLOAT} weight_dtype groups transposed source place has_norm"


def saved(options: str = "") -> Callable[[Class], Class]:
    """Registers a class. A file stores these attributes of it, besides buffers and children."""

    def register(cls: Class) -> Class:
        SAVED[cls] = options.split()
        return cls

    return register
