"""The ops that fxq understands, and the ways to spell each.

This is the only place that knows that `nn.ReLU`, `F.relu` and `x.relu()` are one op. Graph nodes
and backend patterns are both read through it.
"""

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import BatchNorm

# A module class, a function, or the name of a tensor method.
Spelling = type[nn.Module] | Callable[..., object] | str


class Kind(enum.Enum):
    CONV = enum.auto()
    LINEAR = enum.auto()
    EMBEDDING = enum.auto()
    NORM = enum.auto()
    ADD = enum.auto()
    MUL = enum.auto()
    ACTIVATION = enum.auto()  # a clamp that a layer's epilogue can apply
    POINTWISE = enum.auto()  # any other function of each value, run as a table
    CAT = enum.auto()
    PAD = enum.auto()
    UPSAMPLE = enum.auto()
    DROPOUT = enum.auto()  # does nothing in eval mode
    MAX_POOL = enum.auto()
    AVG_POOL = enum.auto()
    SHAPE = enum.auto()  # moves values about without reading them
    METADATA = enum.auto()  # reads sizes, which are the same in every format


LAYER_KINDS = (Kind.CONV, Kind.LINEAR)
WEIGHTED_KINDS = (*LAYER_KINDS, Kind.EMBEDDING)
ELEMENTWISE_KINDS = (Kind.ADD, Kind.MUL, Kind.ACTIVATION, Kind.POINTWISE)
# These only select among their input's values, so their output keeps their input's qparams.
QPARAMS_KEEPING_KINDS = (
    Kind.ACTIVATION,
    Kind.MAX_POOL,
    Kind.SHAPE,
    Kind.PAD,
    Kind.UPSAMPLE,
    Kind.DROPOUT,
)
REQUIRED: object = object()


@dataclass(frozen=True, eq=False)
class OpType:
    """An op. Its functions take `inputs`, `state` and `options`, in that order.

    A module spelling has attributes of the same names.
    """

    name: str
    kind: Kind
    spellings: tuple[Spelling, ...]
    inputs: tuple[str, ...] = ("input",)
    state: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    rank: int = 0  # spatial dimensions
    live: tuple[str, ...] = ()  # the options that may be computed by the graph
    transposed: bool = False  # its weight is stored with the inputs first


def transposed_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The one spelling that `x @ weight` and `addmm(bias, x, weight)` are given."""
    return F.linear(input, weight.t(), bias)


def batch_norm_of(x: Tensor, norm: Any) -> Tensor:
    """Runs only the batch norm of a subclass that does more in its `forward`."""
    stock = nn.SyncBatchNorm if isinstance(norm, nn.SyncBatchNorm) else BatchNorm
    return stock.forward(norm, x)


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
    back = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
    traits = {"live": ("output_padding",), "transposed": True}
    yield of("conv_transpose", Kind.CONV, "ConvTranspose", state=_WEIGHTS, options=back, **traits)
    maximum = {**_WINDOW, "dilation": 1, "ceil_mode": False, "return_indices": False}
    builtin = getattr(torch, f"max_pool{n}d")
    yield of("max_pool", Kind.MAX_POOL, "MaxPool", builtin, options=maximum)
    average = {**_WINDOW, "ceil_mode": False, "count_include_pad": True, "divisor_override": None}
    yield of("avg_pool", Kind.AVG_POOL, "AvgPool", options=average)
    size = {"output_size": REQUIRED}
    yield of("adaptive_avg_pool", Kind.AVG_POOL, "AdaptiveAvgPool", options=size)
    size = {**size, "return_indices": False}
    yield of("adaptive_max_pool", Kind.MAX_POOL, "AdaptiveMaxPool", options=size)


def _named(kind: Kind, names: str, **fields: Any) -> Iterator[OpType]:
    """An op for each name, with every spelling that torch has under that name."""
    modules = {name.lower(): cls for name, cls in vars(nn).items() if isinstance(cls, type)}
    for name in names.split():
        functions = [getattr(home, n, None) for home in (torch, F) for n in (name, f"{name}_")]
        operators = [getattr(operator, f"__{n}__", None) for n in (name, f"i{name}")]
        methods = [n for n in (name, f"{name}_") if hasattr(torch.Tensor, n)]
        found = [modules.get(name.replace("_", "")), *functions, *operators, *methods]
        # squeeze_ and the like would change the shape of a tensor that others read.
        changes_shape = [
            s for s in found if kind is Kind.SHAPE and str(getattr(s, "__name__", s)).endswith("_")
        ]
        spellings = [s for s in found if s is not None and s not in changes_shape]
        yield OpType(name, kind, tuple(dict.fromkeys(spellings)), **fields)


def _classes(*stems: str) -> tuple[Spelling, ...]:
    return tuple(getattr(nn, f"{stem}{n}d") for stem in stems for n in (1, 2, 3))


_BINARY = ("input", "other")
_RESIZE = {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None}

OP_TYPES = (
    *(op for n in (1, 2, 3) for op in _spatial_types(n)),
    OpType("linear", Kind.LINEAR, (nn.Linear, F.linear), state=_WEIGHTS),
    OpType(
        "embedding",
        Kind.EMBEDDING,
        (nn.Embedding, F.embedding),
        state={"weight": REQUIRED},
        options=dict.fromkeys(
            ["padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"]
        ),
    ),
    OpType(
        "batch_norm",
        Kind.NORM,
        (nn.BatchNorm2d, nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm, F.batch_norm),
        state={"running_mean": REQUIRED, "running_var": REQUIRED, "weight": None, "bias": None},
        options={"training": False, "momentum": 0.1, "eps": 1e-5},
    ),
    *_named(Kind.ADD, "add", inputs=_BINARY, options={"alpha": 1}),
    *_named(Kind.MUL, "mul", inputs=_BINARY),
    *_named(Kind.ACTIVATION, "relu relu6", options={"inplace": False}),
    *_named(Kind.POINTWISE, "silu hardswish hardsigmoid gelu sigmoid tanh mish elu celu selu erf"),
    *_named(Kind.POINTWISE, "leaky_relu softplus softsign logsigmoid tanhshrink softshrink"),
    *_named(Kind.POINTWISE, "hardtanh clamp clip clamp_min clamp_max abs neg square pow"),
    *_named(Kind.POINTWISE, "sub div truediv"),
    *_named(Kind.AVG_POOL, "mean", options={"dim": REQUIRED, "keepdim": False}),
    OpType(
        "cat",
        Kind.CAT,
        (torch.cat, torch.concat, torch.concatenate),
        ("tensors",),
        options={"dim": 0},
    ),
    OpType(
        "pad",
        Kind.PAD,
        (F.pad, *_classes("ZeroPad", "ConstantPad")),
        options={"padding": REQUIRED, "mode": "constant", "value": None},
        live=("padding",),
    ),
    OpType(
        "upsample",
        Kind.UPSAMPLE,
        (nn.Upsample, F.interpolate, F.upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d),
        options={**_RESIZE, "recompute_scale_factor": None, "antialias": False},
        live=("size",),
    ),
    OpType("dropout", Kind.DROPOUT, (nn.Dropout, *_classes("Dropout"), nn.AlphaDropout)),
    OpType("edge_pad", Kind.SHAPE, _classes("ReflectionPad", "ReplicationPad", "CircularPad")),
    OpType("reshape", Kind.SHAPE, (torch.reshape, "reshape", "view", "reshape_as", "view_as")),
    OpType("expand", Kind.SHAPE, ("expand", "expand_as")),
    OpType("getitem", Kind.SHAPE, (operator.getitem,)),
    *_named(Kind.SHAPE, "flatten unflatten squeeze unsqueeze permute transpose movedim contiguous"),
    *_named(Kind.SHAPE, "chunk split narrow flip roll repeat clone"),
    *_named(Kind.SHAPE, "pixel_shuffle pixel_unshuffle channel_shuffle"),
    OpType("size", Kind.METADATA, ("size", "dim", "numel", torch.numel, len)),
)

BY_NAME = {op.name: op for op in OP_TYPES}
_BY_SPELLING = {spelling: op for op in OP_TYPES for spelling in op.spellings}
# To a backend it is the same op.
_BY_SPELLING[transposed_linear] = replace(
    BY_NAME["linear"], spellings=(nn.Linear, transposed_linear), transposed=True
)


def op_type_of(spelling: Spelling) -> OpType | None:
    return _BY_SPELLING.get(spelling)
