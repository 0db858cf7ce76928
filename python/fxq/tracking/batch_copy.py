"""Copies a batch of any type, so that a forward that changes it can be run on it again."""

import copy
import copyreg
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_DEPTH = 12  # which also ends a cycle


def _shallow(value: object) -> object:
    try:
        return value if callable(value) or isinstance(value, ModuleType) else copy.copy(value)
    except (TypeError, copy.Error):  # such as an open file
        return value


def _clone(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _attributes(value: object) -> list[str]:
    slots = (name for name in copyreg._slotnames(type(value)) if hasattr(value, name))  # type: ignore[attr-defined]
    return [*getattr(value, "__dict__", ()), *slots]


def copy_of(
    value: object, of_tensor: Callable[[Tensor], Tensor] = _clone, depth: int = _DEPTH
) -> Any:
    """Copies a batch. Unlike `deepcopy`, it takes only a view's values, and leaves models alone."""
    if isinstance(value, Tensor | np.ndarray):
        return of_tensor(value) if isinstance(value, Tensor) else value.copy("K")
    if depth and isinstance(value, tuple):
        items = [copy_of(item, of_tensor, depth - 1) for item in value]
        return getattr(value, "_make", type(value))(items)
    if not depth or (result := _shallow(value)) is value:
        return value
    if isinstance(result, dict | list):
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = copy_of(result[key], of_tensor, depth - 1)
    for name in _attributes(result):
        object.__setattr__(result, name, copy_of(getattr(result, name), of_tensor, depth - 1))
    return result


def leaves_of(value: object, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, object]]:
    """All that is in a batch or a result, each with the keys and attributes that lead to it."""
    members: Iterable[tuple[object, object]]
    if isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, tuple | list):
        members = enumerate(value)
    elif isinstance(value, Tensor | np.ndarray | ModuleType | Enum) or callable(value):
        members = ()
    else:
        members = [(name, getattr(value, name)) for name in _attributes(value)]
    if not (members and depth):
        yield path, value
        return
    for key, member in members:
        yield from leaves_of(member, f"{path}.{key}", depth - 1)
