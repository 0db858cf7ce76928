"""Single ONNX nodes, for both of torch's exporters. The older one traces real values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Any, *operands: Tensor) -> Tensor:
        return node[1](*operands)

    @staticmethod
    def symbolic(graph: Any, node: Any, *operands: Any) -> Any:
        name, _, attributes = node
        return graph.op(name, *operands, **{f"{key}_i": n for key, n in attributes.items()})


def node(
    name: str,
    operands: Sequence[Tensor],
    compute: Callable[..., Tensor],
    dtype: torch.dtype,
    shape: Sequence[int],
    **attributes: int,
) -> Tensor:
    if torch.jit.is_tracing():
        return _Traced.apply((name, compute, attributes), *operands)
    return torch.onnx.ops.symbolic(name, operands, dict(attributes), dtype=dtype, shape=shape)


def quantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    def compute(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        limits = torch.iinfo(zero_point.dtype)
        return ((x / scale).round() + zero_point).clamp(limits.min, limits.max).to(zero_point.dtype)

    return node("QuantizeLinear", [x, scale, zero_point], compute, zero_point.dtype, x.shape)


def dequantize_linear(x: Tensor, scale: Tensor, zero_point: Tensor, **layout: int) -> Tensor:
    """`layout` has the `axis` along which the scales run, and perhaps their `block_size`."""

    def spread(values: Tensor, like: Tensor) -> Tensor:
        if "block_size" in layout:
            return values.repeat_interleave(layout["block_size"], 0)[: len(like)]
        return values.view(-1, *[1] * (like.dim() - 1 - layout["axis"])) if layout else values

    def compute(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x.float() - spread(zero_point, x)) * spread(scale, x)

    operands = [x, scale, zero_point]
    return node("DequantizeLinear", operands, compute, torch.float32, x.shape, **layout)
