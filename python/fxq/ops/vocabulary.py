"""The ops that fxq understands, and the ways to spell each.

This is the only place that knows that `nn.ReLU`, `F.relu` and `x.relu()` are one op. Graph nodes
and backend patterns are both read through it.
"""

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# A module class, a function, or the name of a tensor method.
Spelling = type[nn.Module] | Callable[..., Any] | str


class Kind(enum.Enum):
    CONV = enum.auto()
    LINEAR = enum.auto()
    NORM = enum.auto()
    ADD = enum.auto()
    ACTIVATION = enum.auto()
    MAX_POOL = enum.auto()
    AVG_POOL = enum.auto()
    SHAPE = enum.auto()  # moves values about without reading them
    METADATA = enum.auto()  # reads sizes, which are the same in every format


LAYER_KINDS = (Kind.CONV, Kind.LINEAR)
REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class OpType:
    """`inputs`, `state` and `options` in turn are the parameters of the functional spellings.

    A module spelling has attributes of the same names.
    """

    name: str
    kind: Kind
    spellings: tuple[Spelling, ...]
    inputs: tuple[str, ...] = ("input",)
    state: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    rank: int = 0  # spatial dimensions


def _spelled(module: str, function: str, *more: Spelling) -> tuple[Spelling, ...]:
    return (getattr(nn, module), getattr(F, function), *more)


_WEIGHTS = {"weight": REQUIRED, "bias": None}
_WINDOW = {"kernel_size": REQUIRED, "stride": None, "padding": 0}


def _spatial_types(n: int) -> Iterator[OpType]:
    def of(name: str, kind: Kind, module: str, *more: Spelling, **fields: Any) -> OpType:
        spellings = _spelled(f"{module}{n}d", f"{name}{n}d", *more)
        return OpType(f"{name}{n}d", kind, spellings, rank=n, **fields)

    conv = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros"}
    yield of("conv", Kind.CONV, "Conv", state=_WEIGHTS, options=conv)
    maximum = {**_WINDOW, "dilation": 1, "ceil_mode": False, "return_indices": False}
    builtin = getattr(torch, f"max_pool{n}d")
    yield of("max_pool", Kind.MAX_POOL, "MaxPool", builtin, options=maximum)
    average = {**_WINDOW, "ceil_mode": False, "count_include_pad": True, "divisor_override": None}
    yield of("avg_pool", Kind.AVG_POOL, "AvgPool", options=average)
    size = {"output_size": REQUIRED}
    yield of("adaptive_avg_pool", Kind.AVG_POOL, "AdaptiveAvgPool", options=size)
    size = {**size, "return_indices": False}
    yield of("adaptive_max_pool", Kind.MAX_POOL, "AdaptiveMaxPool", options=size)


OP_TYPES = (
    *(op for n in (1, 2, 3) for op in _spatial_types(n)),
    OpType("linear", Kind.LINEAR, (nn.Linear, F.linear), state=_WEIGHTS),
    OpType(
        "batch_norm",
        Kind.NORM,
        (nn.BatchNorm2d, nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, F.batch_norm),
        state={"running_mean": REQUIRED, "running_var": REQUIRED, "weight": None, "bias": None},
        options={"training": False, "momentum": 0.1, "eps": 1e-5},
    ),
    OpType(
        "add",
        Kind.ADD,
        (torch.add, operator.add, operator.iadd, "add", "add_"),
        inputs=("input", "other"),
        options={"alpha": 1},
    ),
    OpType(
        "relu",
        Kind.ACTIVATION,
        (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"),
        options={"inplace": False},
    ),
    OpType("relu6", Kind.ACTIVATION, (nn.ReLU6, F.relu6), options={"inplace": False}),
    OpType("flatten", Kind.SHAPE, (nn.Flatten, torch.flatten, "flatten")),
    OpType("reshape", Kind.SHAPE, (torch.reshape, "reshape", "view")),
    OpType("size", Kind.METADATA, ("size", "dim", "numel", torch.numel, len)),
)

BY_NAME = {op.name: op for op in OP_TYPES}
_BY_SPELLING = {spelling: op for op in OP_TYPES for spelling in op.spellings}


def op_type_of(spelling: Spelling) -> OpType | None:
    return _BY_SPELLING.get(spelling)
