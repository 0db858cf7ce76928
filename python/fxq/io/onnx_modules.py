"""Each int8 module as ONNX spells it: DequantizeLinear, a float op, and QuantizeLinear.

The edges between them stay uint8, so whatever only moves codes about is exported as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.nn import int8, layers, range_guards, resampling
from fxq.ops import definitions

Module = Any  # one of fxq's, whose attributes vary


def _linear_op(
    name: str, operands: Sequence[Tensor], dtype: torch.dtype, **attributes: Any
) -> Tensor:
    shape = operands[0].shape
    return torch.onnx.ops.symbolic(name, operands, attributes, dtype=dtype, shape=shape)


class Grid(nn.Module):
    def __init__(self, grid: Tensor, activation: str = "none") -> None:
        super().__init__()
        self.scale, self.zero_point = nn.Buffer(grid[0].clone()), nn.Buffer(grid[1].byte())
        ends = definitions.activate(grid[2:].byte(), grid, activation)
        self.low, self.high = ends.tolist()

    def quantize(self, x: Tensor) -> Tensor:
        codes = _linear_op("QuantizeLinear", [x.float(), self.scale, self.zero_point], torch.uint8)
        # After the rounding, where it does not keep a runtime from fusing the op before.
        return codes if (self.low, self.high) == (0, 255) else codes.clamp(self.low, self.high)

    def dequantize(self, codes: Tensor) -> Tensor:
        return _linear_op("DequantizeLinear", [codes, self.scale, self.zero_point], torch.float32)


class Constant(nn.Module):
    """Integers with a scale for each index of one axis."""

    def __init__(self, codes: Tensor, scale: Tensor, axis: int) -> None:
        super().__init__()
        self.codes, self.scale = nn.Buffer(codes.contiguous()), nn.Buffer(scale.contiguous())
        self.zero_point, self.axis = nn.Buffer(torch.zeros_like(scale, dtype=codes.dtype)), axis

    def forward(self) -> Tensor:
        operands = [self.codes, self.scale, self.zero_point]
        return _linear_op("DequantizeLinear", operands, torch.float32, axis=self.axis)


def _grid(grid: Tensor | None, activation: str = "none") -> Any:
    return None if grid is None else Grid(grid, activation)


class _Layer(nn.Module):
    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.activation, self.float_dtype = layer.activation, layer.float_dtype
        self.input, self.residual = _grid(layer.input_grid), _grid(layer.residual_grid)
        self.output = _grid(layer.output_grid, layer.activation)
        # Runtimes fuse a conv only with the QuantizeLinear right after it.
        self.inner = _grid(layer.inner_grid if layer.output_grid is not None else None)
        self.float_bias, self.integer_bias = layer.bias, None
        if layer.bias is not None:
            scale = layer.input_grid[0] * layer.weight_scale
            steps = torch.where(layer.bias == 0, 0, layer.bias / scale).round()
            # Only a layer that writes codes has had its scales chosen so that this holds.
            if steps.abs().max() <= 2**30:
                self.integer_bias = Constant(steps.int(), scale, 0)

    def biases(self) -> Tensor | None:
        return self.float_bias if self.integer_bias is None else self.integer_bias()

    def product(self, x: Tensor, output_padding: list[int] | None) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        output_padding: list[int] | None = None,
        x_grid: None = None,
    ) -> Tensor:
        y = self.product(x, output_padding)
        if residual is not None:
            y = y if self.inner is None else self.inner.dequantize(self.inner.quantize(y))
            y = y + (
                residual.float() if self.residual is None else self.residual.dequantize(residual)
            )
        if self.output is not None:
            return self.output.quantize(y)
        activation: Any = {"none": lambda y: y, "relu": F.relu, "relu6": F.relu6}[self.activation]
        return activation(y).to(self.float_dtype)


class Linear(_Layer):
    def __init__(self, layer: Module) -> None:
        super().__init__(layer)
        self.matrix = Constant(layer.weight_int8.t(), layer.weight_scale, 1)

    def product(self, x: Tensor, output_padding: list[int] | None) -> Tensor:
        x = self.input.dequantize(x)
        if self.float_bias is None:
            return x @ self.matrix()
        if x.dim() == 2:
            return torch.addmm(self.biases(), x, self.matrix())  # type: ignore[arg-type]
        return x @ self.matrix() + self.float_bias


class Conv(_Layer):
    def __init__(self, layer: Module) -> None:
        super().__init__(layer)
        self.layer = (layer,)  # for its geometry; its buffers are not to be exported
        codes, scale = layer.as_stored_in_float(layer.weight_int8), layer.weight_scale
        self.kernel, self.gain = Constant(codes, scale, 0), None
        if layer.transposed and layer.groups == 1:
            self.kernel = Constant(codes, scale, 1)
        elif layer.transposed:  # its outputs run along no one axis of the kernel
            self.kernel = Constant(codes, torch.ones(len(codes)), 0)
            self.gain = scale.reshape(-1, *[1] * (codes.dim() - 2))

    def product(self, x: Tensor, output_padding: list[int] | None) -> Tensor:
        (layer,) = self.layer
        rank, padding = len(layer.stride), layer.zero_padding
        is_batched = x.dim() == rank + 2
        x = x if is_batched else x.unsqueeze(0)
        x = F.pad(x, layer.edge_padding, layer.padding_mode) if layer.pads_first else x
        x, extra = self.input.dequantize(x), output_padding or layer.output_padding
        if padding[::2] != padding[1::2]:
            x, padding = F.pad(x, definitions.pad_order(padding)), [0] * 2 * rank
        geometry = (
            layer.stride,
            padding[::2],
            layer.dilation,
            layer.transposed,
            extra,
            layer.groups,
        )
        y = torch.convolution(
            x, self.kernel(), self.biases() if self.gain is None else None, *geometry
        )
        if self.gain is not None:
            y = y * self.gain
            y = y if self.float_bias is None else y + self.float_bias.reshape(self.gain.shape)
        return y if is_batched else y.squeeze(0)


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


class Fitted(Between):
    """ONNX has no guards, so the calibrated grid always holds."""

    def forward(self, *args: Any) -> Any:
        return super().forward(*args), None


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
    cls = Fitted if isinstance(m, range_guards.FittedQuantize) else Between
    factors = m.smoothing
    return cls(lambda x: x if factors is None else x * factors, [], Grid(m.output_grid))


def _norm_quantize(m: Module) -> nn.Module:
    gain, shift = m.gain, m.shift

    def normalized(*parts: Tensor) -> Tensor:
        x = torch.cat(parts, 1)
        shape = [-1] + [1] * (x.dim() - 2)
        return x * gain.view(shape) + shift.view(shape)

    return Between(normalized, [], Grid(m.output_grid, m.activation))


def _pad(m: Module) -> nn.Module:
    zero = int(m.output_grid[1])
    return Between(lambda x, padding: F.pad(x, padding, "constant", zero), [], None)


def _clamp(m: Module) -> nn.Module:
    low, high = m.bounds.tolist()
    return Between(lambda x: x.clamp(low, high), [], None)


SPELLINGS: dict[type, Callable[[Module], nn.Module]] = {
    layers.Int8Linear: Linear,
    layers.Int8Conv: Conv,
    int8.Quantize: _quantize,
    range_guards.FittedQuantize: _quantize,
    range_guards.CheckedQuantize: _quantize,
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
