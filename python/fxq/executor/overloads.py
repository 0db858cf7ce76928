"""Finds the overload of an op that a call in Python means, and its arguments in order."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from fxq._torch import Args, Kwargs, is_dispatched, schema_of
from fxq.executor.proxies import Proxy, node_of, real
from fxq.executor.sizes import Number, Shape, as_real, example_of, fixed, is_setting

_REQUIRED, _UNFIT = object(), object()
_CONSTANTS = {
    "BoolType": bool,
    "StringType": str,
    "ScalarTypeType": torch.dtype,
    "LayoutType": torch.layout,
    "MemoryFormatType": torch.memory_format,
}
_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}
_NUMBERS: dict[str, tuple[type, ...]] = {
    "IntType": (int, np.int64),
    "SymIntType": (int, np.int64),
    "FloatType": (int, float, np.int64, np.float64),
    "NumberType": (int, float, bool, np.int64, np.float64),
}


class Parameter(NamedTuple):
    name: str
    kinds: tuple[str, ...]  # outermost first, as in a list of optional tensors
    length: int | None  # of a list that one number may stand for
    default: Any
    is_keyword: bool


def _kinds(kind: Any) -> tuple[str, ...]:
    is_nested = kind.kind() in ("OptionalType", "ListType")
    return kind.kind(), *(_kinds(kind.getElementType()) if is_nested else ())


@functools.cache
def parameters_of(op: Any) -> list[Parameter]:
    return [
        Parameter(
            p.name,
            _kinds(p.real_type),
            p.N,  # type: ignore[attr-defined]
            p.default_value if p.has_default_value() else _REQUIRED,
            p.kwarg_only,
        )
        for p in schema_of(op).arguments
    ]


@functools.cache
def overloads_of(packet: Any) -> list[Any]:
    found = (getattr(packet, name) for name in packet.overloads())
    return [
        op
        for op in found
        if is_dispatched(op) and not any(a.is_out for a in schema_of(op).arguments)
    ]


def _number(value: Any, kind: str) -> Any:
    example = example_of(value)
    if type(example) not in _NUMBERS[kind]:
        return _UNFIT
    if type(value) is Number:
        return as_real(value) if kind == "FloatType" else value
    value = value.item() if isinstance(value, np.generic) else value
    return (
        float(value)
        if kind == "FloatType"
        else value
        if abs(value) < 2**63 or type(value) is float
        else _UNFIT
    )


def _fitted(value: Any, kinds: tuple[str, ...], length: int | None = None) -> Any:
    kind = kinds[0]
    if kind == "OptionalType":
        return None if value is None else _fitted(value, kinds[1:], length)
    if kind == "TensorType":
        return value if node_of(value) else _UNFIT
    if kind == "ListType":
        if type(value) not in (tuple, list, Shape) and type(real(value)) is not list:
            value = [value] * (length or 0) or [_UNFIT]
        items = [_fitted(item, kinds[1:]) for item in value]
        is_known = kinds[-1] in ("TensorType", "FloatType", "IntType", "SymIntType")
        return items if is_known and not any(item is _UNFIT for item in items) else _UNFIT
    if kind in _NUMBERS:
        return _number(value, kind)
    if kind == "DeviceObjType":
        return torch.device("cpu") if is_cpu(value) else _UNFIT
    value = dtype_for(value)
    return value if type(value) is _CONSTANTS.get(kind) else _UNFIT


def dtype_for(value: Any) -> Any:
    """torch takes Python's own classes for dtypes."""
    is_class = type(value) is Proxy and type(real(value)) is type
    return _DTYPES.get(real(value), value) if is_class else value


def is_cpu(device: object) -> bool:
    return type(device) in (str, torch.device) and str(device) == "cpu"


def _bound(op: Any, args: Args, kwargs: Kwargs, is_method: bool) -> list[Any] | None:
    parameters = parameters_of(op)
    positional, given = [p for p in parameters if not p.is_keyword], dict(kwargs)
    if is_method:
        positional.sort(key=lambda p: p.name != "self")
    last = len(positional) - 1
    takes_sizes = last == is_method and positional[last].kinds[0] == "ListType"
    if takes_sizes and len(args) > last and type(example_of(args[last])) is int:
        args = (*args[:last], args[last:])  # as in x.view(2, 3)
    if "input" in given and not is_method and any(p.name == "self" for p in parameters):
        given["self"] = given.pop("input")
    named = dict(zip((p.name for p in positional), args, strict=False))
    if len(args) > len(positional) or named.keys() & given.keys():
        return None
    given |= named
    values = []
    for p in parameters:
        value = _fitted(given.pop(p.name), p.kinds, p.length) if p.name in given else p.default
        if value is _UNFIT or value is _REQUIRED:
            return None
        values.append(value)
    return None if given else values


def _settled(value: Any, may_vary: bool) -> Any:
    if type(value) is list:
        return [_settled(item, may_vary) for item in value]
    return fixed(value) if type(value) is Number and (is_setting(value) or not may_vary) else value


def resolve(
    ops: list[Any], args: Args, kwargs: Kwargs, is_method: bool
) -> tuple[Any, list[Any]] | None:
    """Settings become constants, which fusions can match. So do aten's axes, which decide ranks."""
    for op in ops:
        if (values := _bound(op, args, kwargs, is_method)) is not None:
            is_aten = op.namespace == "aten"
            varies = (not (is_aten and p.kinds[-1] == "IntType") for p in parameters_of(op))
            return op, list(map(_settled, values, varies))
    return None


def call_with(op: Any, values: list[Any]) -> Any:
    """Runs it on real values. It is left its own defaults, whose enums are mere numbers."""
    given = zip(parameters_of(op), values, strict=True)
    named = {p.name: real(v) for p, v in given if type(v) is Proxy or v is not p.default}
    return op(**named)
