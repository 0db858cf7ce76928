"""Each int8 module as ONNX spells it: DequantizeLinear, a float op, and QuantizeLinear.

The edges between them stay uint8, so whatever only moves codes about is exported as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.io.onnx_layers import Conv, Embedding, FloatLinear, Grid, Linear, Module
from fxq.nn.quantized import elementwise as int8
from fxq.nn.quantized import layers, resampling, weight_only
from fxq.ops import in_float


class Between(nn.Module):
    """A float function of dequantized inputs, whose result is quantized."""

    def __init__(
        self, function: Callable[..., Tensor], inputs: list[Tensor], output: Grid | None
    ) -> None:
        super().__init__()
        self.function, self.output = function, output
        self.inputs: Any = nn.ModuleList(map(Grid, inputs))

    def forward(self, *args: Any) -> Tensor:
        values = args[0] if isinstance(args[0], list | tuple) else args
        floats = [grid.dequantize(x) for grid, x in zip(self.inputs, values, strict=False)]
        y = self.function(*floats, *values[len(floats) :])
        return y if self.output is None else self.output.quantize(y)


class Gate(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.input, self.output = (
            Grid(module.input_grid),
            Grid(module.output_grid, module.activation),
        )
        self.function = module.function

    def forward(self, x: Tensor, values: Tensor) -> Tensor:
        return self.output.quantize(
            self.input.dequantize(x) * in_float.gates(values, self.function)
        )


class Lookup(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.table = nn.Buffer(module.table)

    def forward(self, x: Tensor) -> Tensor:
        operands = [self.table, x.int()]
        return torch.onnx.ops.symbolic("Gather", operands, dtype=torch.uint8, shape=x.shape)


def _pool(name: str, rank: int) -> Any:
    return getattr(F, f"{name}_pool{rank}d")


def _max_pool(m: Module, x: Tensor) -> Tensor:
    return _pool("max", len(m.stride))(
        x, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode
    )


def _avg_pool(m: Module, x: Tensor) -> Tensor:
    window = (m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad)
    divisor = () if m.divisor_override is None else (m.divisor_override,)
    return _pool("avg", len(m.stride))(x, *window, *divisor)


def _adaptive(kind: str, m: Module, x: Tensor) -> Tensor:
    rank = len(m.output_size)
    if set(m.output_size) == {1} and x.dim() == rank + 2:
        name, shape = (
            f"Global{'Max' if kind == 'max' else 'Average'}Pool",
            [*x.shape[:2], *m.output_size],
        )
        return torch.onnx.ops.symbolic(name, [x], dtype=x.dtype, shape=shape)
    return _pool(f"adaptive_{kind}", rank)(x, resampling.resolved(x, m.output_size))


def _upsample(m: Module, x: Tensor, size: list[int] | None = None) -> Tensor:
    mode = ("linear", "bilinear", "trilinear")[x.dim() - 3]
    if size is not None:
        return F.interpolate(x, size, None, mode, m.align_corners)
    return F.interpolate(x, None, m.factors, mode, m.align_corners, not m.steps_by_factor)


def _on_codes(function: Callable[..., Tensor]) -> Callable[[Module], nn.Module]:
    """For ops that keep their grid, and so give the same codes on any."""
    unit = torch.tensor([1.0, 0, 0, 255])
    return lambda m: Between(lambda *args: function(m, *args), [unit], Grid(unit))


def _regridding(function: Callable[..., Tensor]) -> Callable[[Module], nn.Module]:
    return lambda m: Between(lambda x: function(m, x), [m.input_grid], Grid(m.output_grid))


def _binary(function: Callable[..., Tensor]) -> Callable[[Module], nn.Module]:
    return lambda m: Between(function, [m.a_grid, m.b_grid], Grid(m.output_grid, m.activation))


def _quantize(m: Module) -> nn.Module:
    """ONNX has no guards, so values that are far out are clipped."""
    factors = m.smoothing
    return Between(lambda x: x if factors is None else x * factors, [], Grid(m.output_grid))


def _norm_quantize(m: Module) -> nn.Module:
    gain, shift = m.gain, m.shift

    def normalized(*parts: Tensor) -> Tensor:
        x = torch.cat(parts, 1)
        shape = [-1] + [1] * (x.dim() - 2)
        return x * gain.view(shape) + shift.view(shape)

    return Between(normalized, [], Grid(m.output_grid, m.activation))


def _pad(m: Module) -> nn.Module:
    if m.output_grid.dim() > 1:
        grid = m.output_grid
        return Between(lambda x, padding: F.pad(x, padding), [grid], Grid(grid))
    zero = int(m.output_grid[1])
    return Between(lambda x, padding: F.pad(x, padding, "constant", zero), [], None)


def _clamp(m: Module) -> nn.Module:
    low, high = m.bounds.tolist()
    return Between(lambda x: x.clamp(low, high), [], None)


SPELLINGS: dict[type, Callable[[Module], nn.Module]] = {
    layers.Int8Linear: lambda m: FloatLinear(m) if m.is_dynamic else Linear(m),
    layers.Int8Conv: lambda m: nn.Identity() if m.input_grid is None else Conv(m),
    weight_only.WeightOnlyLinear: FloatLinear,
    weight_only.WeightOnlyEmbedding: Embedding,
    int8.Int8Gate: Gate,
    int8.Quantize: _quantize,
    int8.NormQuantize: _norm_quantize,
    int8.Dequantize: lambda m: Between(lambda x: x.to(m.float_dtype), [m.input_grid], None),
    int8.Int8Add: _binary(torch.add),
    int8.Int8Mul: _binary(torch.mul),
    int8.Int8Cat: lambda m: Between(
        lambda *parts: torch.cat(parts, m.dim), list(m.input_grids), Grid(m.output_grid)
    ),
    int8.Int8Lookup: Lookup,
    int8.Int8Pad: _pad,
    int8.Int8Clamp: _clamp,
    resampling.Int8MaxPool: _on_codes(_max_pool),
    resampling.Int8AdaptiveMaxPool: _on_codes(lambda m, x: _adaptive("max", m, x)),
    resampling.Int8Upsample: _on_codes(_upsample),
    resampling.Int8AvgPool: _regridding(_avg_pool),
    resampling.Int8AdaptiveAvgPool: _regridding(lambda m, x: _adaptive("avg", m, x)),
    resampling.Int8Mean: _regridding(lambda m, x: x.mean(m.dims, m.keepdim)),
}
