"""Grids, weights and layers as ONNX spells them: DequantizeLinear, a float op, QuantizeLinear."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.nn.quantized.weight_only import WeightOnly
from fxq.ops import definitions, in_float
from fxq.ops.weights import per_input

Module = Any  # one of fxq's, whose attributes vary
_ACTIVATIONS: Any = {"none": lambda y: y, "relu": F.relu, "relu6": F.relu6, "gelu": F.gelu}


def _linear_op(
    name: str, operands: Sequence[Tensor], dtype: torch.dtype, **attributes: Any
) -> Tensor:
    shape = operands[0].shape
    return torch.onnx.ops.symbolic(name, operands, attributes, dtype=dtype, shape=shape)


class Grid(nn.Module):
    """If `folds`, a layer's weights take over the scales of a per-channel grid, where they can.

    Runtimes fuse a conv only between grids that have one scale.
    """

    def __init__(self, grid: Tensor, activation: str = "none", folds: bool = False) -> None:
        super().__init__()
        is_curve = definitions.is_curve(activation)
        self.curve, self.folded = activation if is_curve else "none", torch.ones(())
        ends = definitions.activate(grid[2:].byte(), grid, "none" if is_curve else activation)
        self.clamps = bool((ends[0] > 0).any() or (ends[1] < 255).any())
        self.low, self.high = nn.Buffer(ends[0].clone()), nn.Buffer(ends[1].clone())
        if folds and grid.dim() > 1 and not is_curve and len(grid[1].unique()) == 1:
            self.folded, grid = grid[0].flatten(), torch.tensor([1, grid[1].max()])
        # Runtimes also fuse ops that have a scale for each channel, and then fail on them.
        self.each = nn.Buffer(grid[:2].clone()) if grid.dim() > 1 else None
        scale, zero_point = torch.tensor([1.0, 0]) if grid.dim() > 1 else grid[:2]
        self.scale, self.zero_point = nn.Buffer(scale.clone()), nn.Buffer(zero_point.byte())

    def quantize(self, x: Tensor) -> Tensor:
        x = x.float() if self.curve == "none" else in_float.activate(x.float(), self.curve)
        x = x if self.each is None else x / self.each[0] + self.each[1]
        codes = _linear_op("QuantizeLinear", [x, self.scale, self.zero_point], torch.uint8)
        # After the rounding, where it does not keep a runtime from fusing the op before.
        return codes.clamp(self.low, self.high) if self.clamps else codes

    def dequantize(self, codes: Tensor) -> Tensor:
        x = _linear_op("DequantizeLinear", [codes, self.scale, self.zero_point], torch.float32)
        return x if self.each is None else (x - self.each[1]) * self.each[0]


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
    return None if grid is None else Grid(grid, activation, folds=True)


class _Layer(nn.Module):
    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.activation, self.float_dtype = layer.activation, layer.float_dtype
        self.input, self.residual = _grid(layer.input_grid), _grid(layer.residual_grid)
        self.output = _grid(layer.output_grid, layer.activation)
        # Runtimes fuse a conv only with the QuantizeLinear right after it.
        self.inner = _grid(layer.inner_grid if layer.output_grid is not None else None)
        self.float_bias, self.integer_bias = layer.bias, None
        outputs = len(layer.weight_scale)
        taken = self.input.folded.reshape(-1)
        taken = taken.repeat_interleave(outputs // len(taken))
        given = 1 if self.output is None else self.output.folded
        self.weight_scale = layer.weight_scale * taken / given
        if layer.bias is not None:
            self.float_bias = layer.bias / given
            unit = definitions.input_scales(layer.input_grid, outputs)
            steps = torch.where(
                layer.bias == 0, 0, layer.bias / (unit * layer.weight_scale)
            ).round()
            scale = unit / taken * self.weight_scale
            # Only a layer that writes codes has had its scales chosen so that this holds.
            if steps.abs().max() <= 2**30:
                self.integer_bias = Constant(steps.int(), scale, 0)

    def biases(self) -> Tensor | None:
        return self.float_bias if self.integer_bias is None else self.integer_bias()

    def product(self, x: Tensor, output_padding: list[int] | None) -> Tensor:
        raise NotImplementedError

    def forward(
        self, x: Tensor, residual: Tensor | None = None, output_padding: list[int] | None = None
    ) -> Tensor:
        y = self.product(x, output_padding)
        if residual is not None:
            y = y if self.inner is None else self.inner.dequantize(self.inner.quantize(y))
            y = y + (
                residual.float() if self.residual is None else self.residual.dequantize(residual)
            )
        if self.output is not None:
            return self.output.quantize(y)
        return _ACTIVATIONS[self.activation](y).to(self.float_dtype)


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
        codes, scale = layer.as_stored_in_float(layer.weight_int8), self.weight_scale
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


class Weight(nn.Module):
    """The rounded weight of a layer whose input has no grid. 4-bit codes take a byte each."""

    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.smoothing = None if layer.smoothing is None else nn.Buffer(layer.smoothing)
        if not isinstance(layer, WeightOnly):
            self.steps = Constant(layer.weight_int8, layer.float_scale(), 0)
            self.shape = list(layer.weight_int8.shape)
            return
        qdata, scale = layer.unpacked()
        self.steps, self.shape = (
            Constant(qdata.flatten(0, 1)[:, None], scale.flatten(), 0),
            layer.shape,
        )

    def smoothed(self) -> Tensor:
        """With its outputs first."""
        values = self.steps()
        is_whole = list(values.shape) == self.shape
        return values if is_whole else values.reshape(self.shape[0], -1)[:, : self.shape[1]]

    def forward(self) -> Tensor:
        weight = self.smoothed()
        if self.smoothing is None:
            return weight
        return weight * per_input(self.smoothing, weight, slice(None))


class FloatLinear(nn.Module):
    """A dynamic or weight-only layer, as its rounded weights before a float product."""

    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.weight, self.bias = Weight(layer), layer.bias
        self.activation, self.float_dtype = layer.activation, layer.float_dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.float() if self.weight.smoothing is None else x * self.weight.smoothing
        y = F.linear(x, self.weight.smoothed(), self.bias)
        return _ACTIVATIONS[self.activation](y).to(self.float_dtype)


class Embedding(nn.Module):
    """It looks up the codes, so that only those rows are made floats."""

    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.table, self.float_dtype = Weight(layer), layer.float_dtype

    def forward(self, input: Tensor) -> Tensor:
        (count, width), steps = self.table.shape, self.table.steps
        groups = len(steps.scale) // count
        codes = F.embedding(input, steps.codes.view(count, -1)).unflatten(-1, (groups, -1))
        scales = F.embedding(input, steps.scale.view(count, groups)).unsqueeze(-1)
        rows = (codes.float() * scales).flatten(-2)[..., :width]
        smoothing = self.table.smoothing
        return (rows if smoothing is None else rows * smoothing).to(self.float_dtype)
