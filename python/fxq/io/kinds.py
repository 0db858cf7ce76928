"""The modules that a file may ask for by name, and the attributes that it gives each.

These names and attributes are part of the format. `migrations/` has what format 1 lacks.
"""

from typing import Any

import torch
from torch import nn

from fxq.errors import FileError
from fxq.formats.base import FORMATS
from fxq.io.migrations.modules import ADDED_OPTIONS, RENAMED_KINDS, default_format
from fxq.io.values import decode, encode, require
from fxq.nn.folded import LinearNorm
from fxq.nn.quantized import layers, resampling, weight_only
from fxq.nn.quantized.elementwise import (
    Dequantize,
    Int8Add,
    Int8Cat,
    Int8Clamp,
    Int8Gate,
    Int8Lookup,
    Int8Module,
    Int8Mul,
    Int8Pad,
    NormQuantize,
    Quantize,
)
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.recurrent import Direction
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.nn.quantized.weighted import WeightHolder

_WRITER = "float_dtype reorders dim_order"
_HOLDER = f"{_WRITER} weight_dtype groups transposed source place has_norm"
_LINEAR = f"{_HOLDER} activation in_features out_features"
_PACKING = "is_packed shape group_size"
_WINDOW = "kernel_size stride padding ceil_mode"
_OPTIONS: dict[type[nn.Module], str] = {
    Quantize: "subject falls_back",
    NormQuantize: "activation subject falls_back",
    Dequantize: _WRITER,
    Int8Add: "activation",
    Int8Mul: "activation",
    Int8Gate: "function activation",
    Int8Lookup: "formula",
    Int8Cat: "dim",
    Int8Pad: "",
    Int8Clamp: "activation",
    resampling.Int8MaxPool: f"{_WINDOW} dilation",
    resampling.Int8AvgPool: f"{_WINDOW} count_include_pad divisor_override",
    resampling.Int8AdaptiveMaxPool: "output_size",
    resampling.Int8AdaptiveAvgPool: "output_size",
    resampling.Int8Mean: "dims keepdim",
    resampling.Int8Upsample: "factors steps_by_factor align_corners",
    layers.Int8Linear: f"{_LINEAR} is_dynamic row_quant_max falls_back",
    layers.Int8Conv: f"{_HOLDER} activation in_channels out_channels kernel_size stride dilation "
    "padding_mode pads_first edge_padding zero_padding output_padding channels_last falls_back",
    layers.LiveWeights: "transposed rounds_bias pads_same limit pair_limit per_channel",
    weight_only.WeightOnlyLinear: f"{_LINEAR} {_PACKING}",
    weight_only.WeightOnlyEmbedding: f"{_HOLDER} {_PACKING} num_embeddings embedding_dim "
    "padding_idx",
    Experts: _HOLDER,
    Direction: "is_lstm reverse quant_max group_size",
    LinearNorm: "",
}
_BY_NAME = {cls.__name__: cls for cls in _OPTIONS}

# fxq adds modules of these classes, such as a conv with a norm folded in that stayed in float.
STOCK: dict[str, type[nn.Module]] = {
    cls.__name__: cls
    for cls in (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ModuleList),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}


def is_own(module: nn.Module) -> bool:
    return type(module) in _OPTIONS


def options_of(module: nn.Module) -> dict[str, Any]:
    options = {name: encode(getattr(module, name)) for name in _OPTIONS[type(module)].split()}
    if isinstance(module, WeightOnly) and module.format != default_format(module):
        options["format"] = module.format
    return options


def empty(cls: type[nn.Module]) -> nn.Module:
    """An instance that has none of what its constructor would give it."""
    module = cls.__new__(cls)
    nn.Module.__init__(module)
    return module


def build(kind: str, options: dict[str, Any], engine: str, debug: bool) -> nn.Module:
    """The module, as yet without its buffers and children."""
    kind = RENAMED_KINDS.get(kind, kind)
    options = {**ADDED_OPTIONS.get(kind, {}), **options}
    format = options.pop("format", None)
    require(kind in _BY_NAME, f"{kind!r:.60} is not a kind of module")
    module, names = empty(_BY_NAME[kind]), _OPTIONS[_BY_NAME[kind]].split()
    require(options.keys() == set(names), f"a {kind} has the wrong options")
    vars(module).update({name: decode(options[name]) for name in names})
    if isinstance(module, Int8Module | Direction):
        vars(module)["debug"] = debug
    if isinstance(module, layers.Int8Layer | Direction):
        vars(module)["engine"] = engine
    if isinstance(module, WeightOnly):
        if (format := format or default_format(module)) not in FORMATS:
            raise FileError(f"The file has weights in the format {format!r:.40}. Upgrade fxq.")
        module.set_format(format)
    if isinstance(module, Direction):
        module.hr = None
    if isinstance(module, WeightHolder):
        module.like_float = nn.Parameter(torch.empty(0, dtype=module.weight_dtype), False)
    return module
