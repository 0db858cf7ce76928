"""Constants as JSON. What JSON has no form for is an object with one key, which names its kind."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx

from fxq.errors import FileError

Entry = dict[str, Any]  # a JSON object
_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}
_SEQUENCES: dict[str, Callable[[list[Any]], object]] = {
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "complex": lambda parts: complex(*map(float, parts)),
    "dict": dict,
    "ellipsis": lambda _: ...,
}
_LISTS = (list, fx.immutable_collections.immutable_list)
_DICTS = (dict, fx.immutable_collections.immutable_dict)


class Malformed(Exception):
    """The description breaks a rule of the format. The message says which."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Malformed(problem)


def _unsupported(value: object) -> NoReturn:
    raise FileError(f"A file cannot hold the {type(value).__name__} {value!r:.60}.")


def _unknown(kind: str, content: object) -> NoReturn:
    raise Malformed(f"a value of kind {kind!r:.40} is not allowed here")


def _parts(value: Any) -> tuple[str, Any] | None:
    if type(value) in (slice, range):
        return type(value).__name__, (value.start, value.stop, value.step)
    if type(value) in _DICTS:
        return "dict", map(list, value.items())
    if type(value) is complex:
        return "complex", (value.real, value.imag)
    if type(value) in (tuple, torch.Size):
        return type(value).__name__.lower(), value
    return ("ellipsis", ()) if value is ... else None


def encode(value: Any, other: Callable[[object], Any] = _unsupported) -> object:
    """Returns a constant as JSON. `other` gives the JSON of anything else."""
    if type(value) in (float, np.float64):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in _LISTS:
        return [encode(item, other) for item in value]
    if parts := _parts(value):
        return {parts[0]: [encode(item, other) for item in parts[1]]}
    for kind, cls in {**_NAMED, "device": torch.device}.items():
        if isinstance(value, cls):
            return {kind: str(value).removeprefix("torch.")}
    return other(value) or _unsupported(value)


def decode(data: object, other: Callable[[str, object], Any] = _unknown) -> Any:
    """Undoes `encode`. `other` takes any other kind and its content, and gives None if unknown."""
    if isinstance(data, list):
        return [decode(item, other) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([decode(item, other) for item in content])
    if kind in _NAMED:
        value = vars(torch).get(content)
        require(isinstance(value, _NAMED[kind]), f"{content!r:.40} is no {kind}")
        return value
    if kind in ("float", "device"):
        return float(content) if kind == "float" else torch.device(content)
    value = other(kind, content)
    return _unknown(kind, content) if value is None else value
