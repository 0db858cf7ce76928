"""Each int8 module as float ops between DequantizeLinear and QuantizeLinear.

Ops that only move values about work on uint8, and are exported as they are.
"""

import operator
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import buffers_of
from fxq.export.onnx_dialect import UNIT, OnnxDialect
from fxq.export.onnx_nodes import node
from fxq.nn.quantized import resampling
from fxq.nn.quantized.base import Int8Module
from fxq.nn.quantized.edges import Dequantize, NormQuantize, Quantize
from fxq.nn.quantized.elementwise import (
    Int8Add,
    Int8Cat,
    Int8Clamp,
    Int8Gate,
    Int8Lookup,
    Int8Mul,
    Int8Pad,
)
from fxq.nn.quantized.layers import Int8Conv, Int8Linear
from fxq.nn.quantized.weight_only import WeightOnlyEmbedding, WeightOnlyLinear
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops import in_float

Lower = Callable[..., Tensor]  # takes the dialect, the module and its arguments


def _layer(onnx: OnnxDialect, m: WeightedLayer, *args: Tensor) -> Tensor:
    y = onnx.layer(m, *args)
    return y.to(m.float_dtype) if buffers_of(m).get("output_grid") is None else y


def _embedding(onnx: OnnxDialect, m: WeightOnlyEmbedding, ids: Tensor) -> Tensor:
    """Looks up the integers, so that only those rows become floats."""
    qdata, scale = m.unpacked()
    groups = F.embedding(ids, onnx.constant(qdata.flatten(1))).unflatten(-1, qdata.shape[1:])
    rows = groups.float() * F.embedding(ids, onnx.constant(scale)).unsqueeze(-1)
    return onnx.read_per_token(m, rows.flatten(-2)[..., : m.embedding_dim]).to(m.float_dtype)


def _quantize(onnx: OnnxDialect, m: Int8Module, x: Tensor) -> Tensor:
    """Quantizes with no range check, which ONNX lacks, so far-out values are clipped."""
    return onnx.write(x if m.smoothing is None else x * onnx.constant(m.smoothing), m.output_grid)


def _norm_quantize(onnx: OnnxDialect, m: Int8Module, parts: list[Tensor]) -> Tensor:
    def normalized(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 2)
        return x * gain.view(shape) + shift.view(shape)

    y = onnx.apply(normalized, torch.cat(parts, 1), *map(onnx.constant, (m.gain, m.shift)))
    return onnx.write(y, m.output_grid, m.activation)


def _binary(function: Lower, onnx: OnnxDialect, m: Int8Module, a: Tensor, b: Tensor) -> Tensor:
    y = function(onnx.read(a, m.a_grid), onnx.read(b, m.b_grid))
    return onnx.write(y, m.output_grid, m.activation)


def _gate(onnx: OnnxDialect, m: Int8Module, x: Tensor, values: Tensor) -> Tensor:
    y = onnx.read(x, m.input_grid) * in_float.gates(values, m.function)
    return onnx.write(y, m.output_grid, m.activation)


def _cat(onnx: OnnxDialect, m: Int8Module, parts: list[Tensor]) -> Tensor:
    return onnx.write(torch.cat(list(map(onnx.read, parts, m.input_grids)), m.dim), m.output_grid)


def _gather(table: Tensor, x: Tensor) -> Tensor:
    return node("Gather", [table, x.int()], operator.getitem, torch.uint8, x.shape)


def _pad(onnx: OnnxDialect, m: Int8Module, x: Tensor, padding: list[int]) -> Tensor:
    if m.output_grid.dim() > 1:
        return onnx.write(F.pad(onnx.read(x, m.output_grid), padding), m.output_grid)
    return F.pad(x, padding, "constant", int(m.output_grid[1]))


def _in_float(function: Lower, onnx: OnnxDialect, m: Int8Module, *args: Tensor) -> Tensor:
    """Reads each input with its qparams. An op that has none gives the same integers on any."""
    found = {name: value for name, value in buffers_of(m).items() if name.endswith("_grid")}
    target = found.pop("output_grid", UNIT)
    floats = list(map(onnx.read, args, found.values() or [UNIT]))
    return onnx.write(onnx.apply(partial(function, m), *floats, *args[len(floats) :]), target)


def _max_pool(m: Int8Module, x: Tensor) -> Tensor:
    window = (m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode)
    return getattr(F, f"max_pool{len(m.stride)}d")(x, *window)


def _adaptive_pool(m: Int8Module, x: Tensor) -> Tensor:
    rank, is_max = len(m.output_size), isinstance(m, resampling.Int8AdaptiveMaxPool)
    pool = getattr(F, f"adaptive_{'max' if is_max else 'avg'}_pool{rank}d")
    if set(m.output_size) == {1} and x.dim() == rank + 2:
        name = "GlobalMaxPool" if is_max else "GlobalAveragePool"
        shape = [*x.shape[:2], *[1] * rank]
        return node(name, [x], lambda x: pool(x, 1), x.dtype, shape)
    return pool(x, resampling.resolved(x, m.output_size))


def _upsample(m: Int8Module, x: Tensor, size: list[int] | None = None) -> Tensor:
    mode = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    if size is not None:
        return F.interpolate(x, size, None, mode, m.align_corners)
    return F.interpolate(x, None, m.factors, mode, m.align_corners, not m.steps_by_factor)


_LOWERINGS: dict[type, Lower] = {
    **dict.fromkeys((Int8Linear, Int8Conv, WeightOnlyLinear), _layer),
    WeightOnlyEmbedding: _embedding,
    Quantize: _quantize,
    NormQuantize: _norm_quantize,
    Dequantize: lambda onnx, m, x: onnx.read(x, m.input_grid).to(m.float_dtype),
    Int8Add: partial(_binary, torch.add),
    Int8Mul: partial(_binary, torch.mul),
    Int8Gate: _gate,
    Int8Cat: _cat,
    Int8Lookup: lambda onnx, m, x: onnx.apply(_gather, onnx.constant(m.table), x),
    Int8Pad: _pad,
    Int8Clamp: lambda onnx, m, x: x.clamp(*m.bounds.tolist()),
    resampling.Int8MaxPool: partial(_in_float, _max_pool),
    resampling.Int8AdaptiveMaxPool: partial(_in_float, _adaptive_pool),
    resampling.Int8AdaptiveAvgPool: partial(_in_float, _adaptive_pool),
    resampling.Int8Upsample: partial(_in_float, _upsample),
}


def _on_floats(onnx: OnnxDialect, m: Int8Module, *args: Tensor) -> Tensor:
    return onnx.apply(partial(type(m).forward, m), *args)


def lowering_of(module: nn.Module, keeps_bytes: bool) -> Lower | None:
    """An int8 module with no row is exported as what it computes when it is given a float."""
    if not keeps_bytes and type(module) in (Int8Lookup, Int8Pad, Int8Clamp):
        return _on_floats
    default = partial(_in_float, type(module).forward) if isinstance(module, Int8Module) else None
    return _LOWERINGS.get(type(module), default)
