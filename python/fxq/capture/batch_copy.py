"""Copies a batch of any type, so that a forward that changes it can be run on it again."""

import copy
import copyreg
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_DEPTH = 12  # which also ends a cycle


def _shallow(value: Any) -> Any:
    try:
        return value if callable(value) or isinstance(value, ModuleType) else copy.copy(value)
    except (TypeError, copy.Error):  # such as an open file
        return value


def copy_of(value: Any, depth: int = _DEPTH) -> Any:
    """Unlike `deepcopy`, it takes only a view's own values, and leaves models alone."""
    if isinstance(value, Tensor | np.ndarray):
        return value.detach().clone() if isinstance(value, Tensor) else value.copy("K")
    if depth and isinstance(value, tuple):
        items = [copy_of(item, depth - 1) for item in value]
        return getattr(value, "_make", type(value))(items)
    if not depth or (result := _shallow(value)) is value:
        return value
    if isinstance(result, dict | list):
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = copy_of(result[key], depth - 1)
    slots = (name for name in copyreg._slotnames(type(value)) if hasattr(value, name))  # type: ignore[attr-defined]
    for name in [*getattr(result, "__dict__", ()), *slots]:
        object.__setattr__(result, name, copy_of(getattr(result, name), depth - 1))
    return result
