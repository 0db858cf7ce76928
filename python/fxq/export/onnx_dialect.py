"""The QDQ lowering as ONNX spells it. Values stay uint8 between a quantize and their readers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fxq._torch import Function, buffers_of
from fxq.export.onnx_nodes import dequantize_linear, quantize_linear
from fxq.export.pairs import needs_spreading, spread_input, spread_weight
from fxq.nn.quantized.layers import Int8Conv
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.ops import definitions
from fxq.passes.convert.qdq import QdqLowering, activated

UNIT = torch.tensor([1.0, 0, 0, 255])  # the qparams of an op that gives the same integers on any


class Opaque(nn.Module):
    """A function that needs real shapes, and so runs only when torch exports the model."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def folded_scales(qparams: Tensor | None, activation: str = "none") -> Tensor | None:
    """The per-channel scales that a layer's weights can take over, so that a runtime fuses it."""
    if qparams is None or qparams.dim() == 1 or definitions.is_curve(activation):
        return None
    return qparams[0].flatten() if len(qparams[1].unique()) == 1 else None


class _Rounding(nn.Module):
    """QuantizeLinear or DequantizeLinear, with one scale.

    Runtimes also fuse those that have a scale for each channel, and then fail on them.
    """

    def __init__(self, qparams: Tensor, activation: str, by_layer: bool) -> None:
        super().__init__()
        self.curve = activation if definitions.is_curve(activation) else "none"
        ends = definitions.activate(
            qparams[2:].byte(), qparams, activation if self.curve == "none" else "none"
        )
        self.clamps = bool((ends[0] > 0).any() or (ends[1] < 255).any())
        self.low, self.high = nn.Buffer(ends[0].clone()), nn.Buffer(ends[1].clone())
        if by_layer and folded_scales(qparams, activation) is not None:
            qparams = torch.tensor([1, qparams[1].max()])
        self.each = nn.Buffer(qparams[:2].clone()) if qparams.dim() > 1 else None
        scale, zero_point = torch.tensor([1.0, 0]) if qparams.dim() > 1 else qparams[:2]
        self.scale, self.zero_point = nn.Buffer(scale.clone()), nn.Buffer(zero_point.byte())

    def forward(self, x: Tensor, quantizes: bool) -> Tensor:
        if not quantizes:
            x = dequantize_linear(x, self.scale, self.zero_point)
            return x if self.each is None else (x - self.each[1]) * self.each[0]
        x = activated(x.float(), self.curve)
        x = x if self.each is None else x / self.each[0] + self.each[1]
        x = quantize_linear(x, self.scale, self.zero_point)
        # After the rounding, where it does not keep a runtime from fusing the op before.
        return x.clamp(self.low, self.high) if self.clamps else x


class Constant(nn.Module):
    """Integers with a scale for each index of one axis."""

    def __init__(self, qdata: Tensor, scale: Tensor, axis: int) -> None:
        super().__init__()
        self.qdata, self.scale = nn.Buffer(qdata.contiguous()), nn.Buffer(scale.contiguous())
        self.zero_point, self.axis = nn.Buffer(torch.zeros_like(scale, dtype=qdata.dtype)), axis

    def forward(self) -> Tensor:
        return dequantize_linear(self.qdata, self.scale, self.zero_point, axis=self.axis)


class _Blocks(nn.Module):
    """A matrix of 4-bit values, inputs first. They are bytes here, and are packed in the file."""

    def __init__(self, layer: WeightOnly) -> None:
        super().__init__()
        centred, scale = layer.unpacked()
        is_symmetric = buffers_of(layer)["weight_zero_point"] is None
        offset = (
            torch.zeros_like(centred[..., 0]) if is_symmetric else -centred.amin(2).clamp(max=0)
        )
        dtype = torch.int8 if is_symmetric else torch.uint8
        qdata = (centred + offset.unsqueeze(2)).flatten(1)[:, : layer.shape[1]]
        parts = qdata.to(dtype), scale, offset.to(dtype)
        self.qdata, self.scale, self.zero_point = (nn.Buffer(p.t().contiguous()) for p in parts)
        self.size = layer.group_size

    def forward(self) -> Tensor:
        return dequantize_linear(
            self.qdata, self.scale, self.zero_point, axis=0, block_size=self.size
        )


class Matrix(nn.Module):
    """The weight of a layer whose input has no qparams, outputs first.

    A matrix is stored with its inputs first, which ONNX Runtime fuses to MatMulNBits.
    """

    def __init__(self, layer: WeightedLayer) -> None:
        super().__init__()
        qdata, scale = layer.qdata(), layer.float_scale()
        self.is_matrix = not isinstance(layer, Int8Conv)
        if isinstance(layer, WeightOnly) and layer.is_packed:
            self.values: nn.Module = _Blocks(layer)
        else:
            self.values = (
                Constant(qdata.t(), scale, 1) if self.is_matrix else Constant(qdata, scale, 0)
            )

    def forward(self) -> Tensor:
        return self.values().t() if self.is_matrix else self.values()


def _static_parameters(layer: WeightedLayer) -> tuple[Tensor, Tensor | None, nn.Module | None]:
    """The weight's scales, the float bias, and the same as int32, with any folded scales."""
    taken, given = (
        folded_scales(layer.input_grid),
        folded_scales(layer.output_grid, layer.activation),
    )
    taken, given = (torch.ones(1) if scales is None else scales for scales in (taken, given))
    taken = taken.repeat_interleave(len(layer.weight_scale) // len(taken))
    scale = layer.weight_scale * taken / given
    if layer.bias is None:
        return scale, None, None
    unit = definitions.input_scales(layer.input_grid, len(scale))
    steps = torch.where(layer.bias == 0, 0, layer.bias / (unit * layer.weight_scale)).round()
    # Only a layer that writes int8 has had its scales chosen so that this holds.
    fits = steps.abs().max() <= 2**30
    return (
        scale,
        layer.bias / given,
        Constant(steps.int(), unit / taken * scale, 0) if fits else None,
    )


def _span(qparams: Tensor, activation: str = "none") -> tuple[Tensor, Tensor]:
    """The least and the greatest value that these qparams hold, on any channel."""
    ends = definitions.activate(qparams[2:].byte(), qparams, activation)
    low, high = (ends - qparams[1]) * qparams[0]
    return low.min(), high.max()


def _qparams_before_residual(layer: WeightedLayer) -> Tensor | None:
    """The layer's own range, less the ends at which the sum is clamped whatever the residual.

    Before a ReLU that is often half of it, so the rounding that only runtimes need is finer.
    """
    own, residual = layer.inner_grid, layer.residual_grid
    if own is None or own.dim() > 1 or residual is None or definitions.is_curve(layer.activation):
        return own
    (low, high), (least, most) = _span(own), _span(residual)
    floor, ceiling = _span(layer.output_grid, layer.activation)
    low, high = low.maximum(floor - most), high.minimum(ceiling - least)
    # One step is spare, so that a whole zero point cuts neither end.
    first, last = own[2:]
    scale = (high - low) / (last - first - 1)
    if not 0 < scale < own[0]:
        return own
    return torch.stack([scale, first + (-low / scale).ceil(), first, last])


def _static_linear(
    x: Tensor, matrix: Tensor, integers: Tensor | None, bias: Tensor | None
) -> Tensor:
    if bias is not None and x.dim() == 2:
        return torch.addmm(bias if integers is None else integers, x, matrix)
    return x @ matrix if bias is None else x @ matrix + bias


def _unrounded_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x @ matrix
    # Two dimensions would make a Gemm, which ONNX Runtime fuses with a ReLU and keeps in float.
    return (x[None] @ matrix + bias)[0] if x.dim() == 2 else x @ matrix + bias


class OnnxDialect(QdqLowering):
    keeps_bytes = True  # between a QuantizeLinear and its readers

    def apply(self, function: Callable[..., Tensor], *args: object) -> Tensor:
        return self.call("op", Opaque(function), *args)

    def constant(self, tensor: Tensor) -> Tensor:
        return self.apply(lambda: tensor)

    def read(self, x: Tensor, qparams: Tensor | None, by_layer: bool = False) -> Tensor:
        if qparams is None:
            return x.float()
        return self.call("dequantize", _Rounding(qparams, "none", by_layer), x, False)

    def write(
        self, y: Tensor, qparams: Tensor | None, activation: str = "none", by_layer: bool = False
    ) -> Tensor:
        if qparams is None:
            return activated(y, activation)
        return self.call("quantize", _Rounding(qparams, activation, by_layer), y, True)

    def read_per_token(self, layer: WeightedLayer, x: Tensor) -> Tensor:
        """Only smooths the input, since the product is in float."""
        return x.float() if layer.smoothing is None else x * self.constant(layer.smoothing)

    def conv_input(self, layer: Int8Conv, x: Tensor) -> Tensor:
        x = super().conv_input(layer, x)
        if not self.spreads(layer):
            return x
        x, qparams = self.apply(partial(spread_input, layer), x), layer.input_grid
        return x if qparams.dim() > 1 else self.read(self.write(x, qparams), qparams)

    def before_residual(self, layer: WeightedLayer, y: Tensor) -> Tensor:
        """Rounds the layer's output, since runtimes fuse a conv only with a QuantizeLinear."""
        inner = None if layer.output_grid is None else _qparams_before_residual(layer)
        return self.read(self.write(y, inner), inner)

    def parameters_of(self, layer: WeightedLayer) -> tuple[Tensor, Tensor | None, nn.Module | None]:
        return _static_parameters(layer)

    def spreads(self, layer: Int8Conv) -> bool:
        return needs_spreading(layer)

    def multiply(self, layer: WeightedLayer, function: Function, x: Tensor) -> Tensor:
        if buffers_of(layer).get("input_grid") is None:
            bias = None if layer.bias is None else self.constant(layer.bias)
            return self.apply(_unrounded_linear, x, self.call("weight", Matrix(layer).values), bias)
        scale, floats, whole = self.parameters_of(layer)
        bias = None if floats is None else self.constant(floats)
        integers = None if whole is None else self.call("bias", whole)
        if not isinstance(layer, Int8Conv):
            matrix = self.call("weight", Constant(layer.weight_int8.t(), scale, 1))
            return self.apply(_static_linear, x, matrix, integers, bias)
        kernel = spread_weight(layer.weight_int8) if self.spreads(layer) else layer.weight_int8
        kernel = layer.as_stored_in_float(kernel)
        if not layer.transposed or layer.groups == 1:
            weight = self.call("weight", Constant(kernel, scale, int(layer.transposed)))
            return function(x, weight, bias if integers is None else integers)
        # Its outputs run along no one axis of the kernel.
        shape = (-1, *[1] * len(layer.stride))
        unscaled = Constant(kernel, torch.ones(len(kernel)), 0)
        y = function(x, self.call("weight", unscaled), None) * self.constant(scale.view(shape))
        return y if bias is None else y + bias.view(shape)
