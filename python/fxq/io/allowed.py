"""What a graph in a file may call. A name is looked up in a table, and never imported."""

import builtins
import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Operator, wrapped_functions
from fxq.ir import input_guards
from fxq.ops.geometry import output_padding_for
from fxq.runtime.state import scope_of

_NAMESPACES: dict[str, object] = {
    "builtins": builtins,
    "math": math,
    "operator": operator,
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.fft": torch.fft,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
}
_OWN = (*input_guards.GUARDS, input_guards.expect_codes, output_padding_for)


@functools.cache
def _lists() -> dict[str, list[str]]:
    lines = Path(__file__).with_name("allowed.txt").read_text().splitlines()
    sections = " ".join(line for line in lines if not line.startswith("#")).split("[")[1:]
    return {name: words.split() for name, words in (part.split("]") for part in sections)}


def _with_in_place_forms(names: list[str]) -> list[str]:
    return [*names, *(f"{name}_" for name in names)]


@functools.cache
def _functions() -> dict[str, object]:
    table: dict[str, object] = {f"fxq.{function.__name__}": function for function in _OWN}
    for prefix, namespace in _NAMESPACES.items():
        names = [*_lists()[prefix], *(f"_foreach_{name}" for name in _lists()[prefix])]
        for name in _with_in_place_forms(names):
            function = vars(namespace).get(name)
            if callable(function):
                table[f"{prefix}.{name}"] = function
    return {**table, "collections.OrderedDict": OrderedDict}


@functools.cache
def _names() -> dict[int, str]:
    return {id(function): name for name, function in reversed(_functions().items())}


@functools.cache
def _methods() -> frozenset[str]:
    of_tensors = _with_in_place_forms([*_lists()["torch"], *_lists()["Tensor"]])
    operators = (f"__{r}{name.rstrip('_')}__" for name in _lists()["operator"] for r in ("", "r"))
    known = (name for name in (*of_tensors, *operators) if hasattr(Tensor, name))
    return frozenset([*known, *_lists()["containers"]])


def is_method(name: object) -> bool:
    return name in _methods()


def is_attribute(name: str) -> bool:
    """Whether a graph may read this field. A method could be handed to something that calls it."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or name[0] == "_":
        return False
    return is_method(name) or not callable(getattr(Tensor, name, None))


def _operator(name: str) -> object:
    namespace, op, *overload = name.split(".")
    is_listed = is_method(op) or f"torch.{op}" in _functions()
    if (namespace == "aten" and is_listed) or f"{namespace}.{op}" in _lists()["torch.ops"]:
        packet = getattr(getattr(torch.ops, namespace), op, None)
        if packet is not None and set(overload[:1]) <= set(packet.overloads()):
            return getattr(packet, overload[0]) if overload else packet
    return None


def name_of(function: object) -> str:
    """Names a function in a file. `model:NAME@MODULE` stands for the model's own code."""
    if isinstance(function, Operator):
        return f"torch.ops.{function}"
    name, home = getattr(function, "__qualname__", function), getattr(function, "__module__", "")
    return _names().get(id(function)) or f"model:{name}@{home}"


def _homeless(name: str) -> str:
    return name.partition("@")[0]


def _is_record(value: object) -> bool:
    """A class that only holds results."""
    if not isinstance(value, type) or issubclass(value, nn.Module):
        return False
    return dataclasses.is_dataclass(value) or (
        issubclass(value, tuple) and hasattr(value, "_fields")
    )


def _in_reach_of(cls: type) -> Iterator[object]:
    yield from vars(cls).values()
    yield from vars(sys.modules.get(cls.__module__, cls)).values()
    for method in filter(inspect.isfunction, vars(cls).values()):
        yield from method.__globals__.values()
        for cell in method.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents


def _declared_by(model: nn.Module) -> Iterator[object]:
    """The output classes that the model's code names, and its functions marked with `fx.wrap`."""
    types = {scope_of(module).module_type for module in model.modules()}
    classes = {c for cls in types for c in cls.__mro__ if not _is_library(c.__module__)}
    wrapped = wrapped_functions
    marked = {id(scope.get(name)) for (_, name), scope in wrapped.items()}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    for (_, name), scope in wrapped.items():
        if scope.get("__name__", "").partition(".")[0] in packages and name in scope:
            yield scope[name]
    for value in (value for cls in classes for value in _in_reach_of(cls)):
        if _is_record(value) or (inspect.isfunction(value) and id(value) in marked):
            yield value


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "fxq", "builtins")


class Functions:
    """The fixed table, and what one float model and the caller add to it."""

    def __init__(self, model: nn.Module, trusted: Iterable[Any]) -> None:
        self._added: dict[str, list[Any]] = {}
        for function in {id(f): f for f in _declared_by(model)}.values():
            self._added.setdefault(_homeless(name_of(function)), []).append(function)
        self._added |= {_homeless(name_of(function)): [function] for function in trusted}

    def find(self, name: str) -> object:
        """Looks a function up. None if it is not allowed, or if the name is ambiguous."""
        if name in _functions():
            return _functions()[name]
        # The module's name only tells namesakes apart, since it may have been `__main__`.
        added = self._added.get(_homeless(name), [])
        if len(added := [f for f in added if name_of(f) == name] or added) == 1:
            return added[0]
        is_operator = name.startswith("torch.ops.") and name.count(".") in (3, 4)
        return _operator(name.removeprefix("torch.ops.")) if is_operator else None
