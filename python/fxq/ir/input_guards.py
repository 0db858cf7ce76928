"""Input guards: a graph's checks of the arguments that its trace took as fixed."""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from fxq.errors import InputError


def _message(label: str, wanted: str) -> str:
    return (
        f"{label} must be {wanted}: the graph was traced for that. Prepare the model with an "
        "example like this call."
    )


def expect_tensor(value: Tensor | None, label: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise InputError(_message(label, "a tensor"))
    return value


def expect_given(value: Any, label: str) -> None:
    if value is None:
        raise InputError(_message(label, "something other than None"))


def expect_rank(value: Tensor, rank: int, label: str) -> None:
    if value.dim() != rank:
        raise InputError(_message(label, f"of rank {rank}, not {value.dim()}"))


def expect_dtype(value: Tensor, dtype: torch.dtype, label: str) -> None:
    if value.dtype != dtype:
        raise InputError(_message(label, f"{dtype}, not {value.dtype}"))


def expect_codes(value: Tensor | None, label: str) -> None:
    if value is None or value.dtype != torch.uint8:
        raise InputError(
            f"{label} is marked as int8, so it must be a plain uint8 tensor: "
            "(x / scale).round() + zero_point, with those of input_qparams()."
        )


def _is_same(value: Any, expected: Any) -> bool:
    if torch.jit.is_scripting():
        # Scripted arguments already have the example's types, apart from None.
        return str(value) == str(expected)
    return type(value) is type(expected) and value == expected


def expect_constant(value: Any, expected: Any, label: str) -> None:
    if not _is_same(value, expected):
        raise InputError(_message(label, f"{expected}"))


def expect_type(value: Any, type_name: str, label: str) -> None:
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
        if type(value).__name__ != type_name:
            raise InputError(_message(label, f"of type {type_name}, not {type(value).__name__}"))


def expect_length(length: int, expected: int, label: str) -> None:
    if length != expected:
        raise InputError(_message(label, f"of length {expected}, not {length}"))


def expect_keywords(keywords: dict[str, Any], expected: list[str]) -> None:
    for name in sorted(keywords.keys() ^ set(expected)):
        raise InputError(
            _message(f"Argument '{name}'", "given" if name in expected else "left out")
        )


GUARDS = (
    expect_tensor,
    expect_given,
    expect_rank,
    expect_dtype,
    expect_constant,
    expect_type,
    expect_length,
    expect_keywords,
)


def bind_placeholders(graph: fx.Graph, bound: inspect.BoundArguments) -> dict[fx.Node, Any]:
    """Gives each of a graph's placeholders its argument in a call, or its default."""
    bound.apply_defaults()
    placeholders = graph.find_nodes(op="placeholder")
    return {node: bound.arguments[str(node.target).lstrip("*")] for node in placeholders}
