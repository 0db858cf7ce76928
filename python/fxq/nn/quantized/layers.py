"""int8 conv and linear, each with its residual add and activation."""

import contextlib
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.errors import InputError
from fxq.nn.quantized.base import FloatFormat, is_autocasting, needs_gradient, refuse_gradient
from fxq.nn.quantized.bounds import fall_back, qparams_if_in_range
from fxq.nn.quantized.weighted import QuantizedWeight, WeightedLayer
from fxq.nn.saved import HAS_WEIGHT, saved
from fxq.ops import definitions, in_float
from fxq.ops.geometry import for_each_axis, zero_padding
from fxq.ops.native import forget_packed
from fxq.ops.weight_calls import Role, WeightCall
from fxq.ops.weights import least_scale_for_bias, quantize_weight, swap_channels


@dataclass(frozen=True)
class LayerState:
    """The buffers of a layer. Qparams are absent where it reads or writes float."""

    weights: QuantizedWeight
    input_grid: Tensor | None = None
    residual_grid: Tensor | None = None
    output_grid: Tensor | None = None
    # The range before the residual add. fxq does not round there, but other runtimes must.
    inner_grid: Tensor | None = None
    residual_bounds: Tensor | None = None  # of a float residual, if the sum is rounded


@dataclass(frozen=True)
class ConvGeometry:
    stride: list[int]
    padding: list[int]  # before and after each axis in turn
    dilation: list[int]
    groups: int
    padding_mode: str = "zeros"
    output_padding: list[int] | None = None  # set for a transposed conv


class Int8Layer(WeightedLayer):
    """A subclass defines `run`, which takes the weights so that they need not be its own."""

    _FOLLOW_THE_STATE = (*WeightedLayer._FOLLOW_THE_STATE, "residual_bounds")

    def __init__(
        self, state: LayerState, activation: str, result: FloatFormat, engine: str, debug: bool
    ) -> None:
        all_qparams = {k: v for k, v in vars(state).items() if k != "weights"}
        weights = state.weights
        super().__init__(
            weights.dtype,
            result if state.output_grid is None else FloatFormat(result.dtype),
            debug,
            weight_int8=weights.packed.qdata,
            weight_scale=weights.packed.scale,
            bias=weights.bias,
            smoothing=weights.smoothing,
            output_gain=weights.gain,
            **all_qparams,
        )
        self.activation, self.engine = activation, engine
        self.falls_back = True  # as in `RangeCheck`

    def forward(
        self, x: Tensor, residual: Tensor | None = None, output_padding: list[int] | None = None
    ) -> Tensor:
        weights = (self.weight_int8, self.weight_scale, self.bias)
        return self.run(x, *weights, residual, output_padding)

    def qparams_for(self, x: Tensor, residual: Tensor | None) -> Tensor | None:
        """Returns the qparams of `x`, or None if this call has to compute in float."""
        if x.is_floating_point():
            return None
        if residual is None:
            return self.input_grid
        if self.residual_grid is not None:
            return None if residual.is_floating_point() else self.input_grid
        refuse_gradient(residual)
        qparams = qparams_if_in_range(
            residual, self.input_grid, self.residual_bounds, "A residual", self.debug
        )
        if qparams is None:
            fall_back("A residual", self.falls_back)
        return qparams

    def in_float(
        self,
        product: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        rank: int,
    ) -> Tensor:
        after = (residual, self.residual_grid, self.output_gain, self.activation)
        return self.written(in_float.finish(product, scale, bias, *after, rank), residual)

    def written(self, y: Tensor, residual: Tensor | None) -> Tensor:
        # Autocast leaves a sum as wide as its wider term.
        narrows = is_autocasting() and (residual is None or residual.dtype != torch.float32)
        return self.as_float_was(y, narrows)

    def __del__(self) -> None:
        # Otherwise the packed copy would stay until another weight is packed.
        with contextlib.suppress(Exception):
            forget_packed(self.weight_int8)

    def extra_repr(self) -> str:
        shape = tuple(self.weight_int8.shape)
        output = "float" if self.output_grid is None else "uint8"
        return f"weight={shape}, activation={self.activation}, output={output}"


@saved(f"{HAS_WEIGHT} activation in_features out_features is_dynamic row_quant_max falls_back")
class Int8Linear(Int8Layer):
    """A static linear layer, or without input qparams a dynamic one, which quantizes per token."""

    is_dynamic: Final[bool]

    def __init__(self, row_quant_max: int, transposed: bool, state: LayerState, *args: Any) -> None:
        super().__init__(state, *args)
        self.transposed = transposed  # type: ignore[misc]
        self.out_features, self.in_features = state.weights.shape
        self.is_dynamic, self.row_quant_max = state.input_grid is None, row_quant_max

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        output_padding: list[int] | None,
    ) -> Tensor:
        if self.is_dynamic:
            if needs_gradient(x) and len(self.weight_scale) > 0:  # or else its weights are live
                return self.written(self.in_training(x, bias, self.activation), residual)
            refuse_gradient(x)
            y = self._per_token(x, weight, scale, bias, self.activation)
        else:
            qparams = self.qparams_for(x, residual)
            if qparams is None:
                product = F.linear(in_float.real(x, self.input_grid), weight.float())
                return self.in_float(product, scale, bias, residual, 0)
            operands = (x, qparams, weight, scale, bias)
            output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
            if self.debug:
                y = definitions.linear(*operands, *output)
            else:
                y = torch.ops.fxq.linear(*operands, *output)
        return self.written(y, residual)

    def _per_token(
        self, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, activation: str
    ) -> Tensor:
        arguments = (x, weight, scale, bias, activation, self.engine, self.row_quant_max)
        if self.debug:
            return definitions.dynamic_linear(*arguments, self.smoothing)
        return torch.ops.fxq.dynamic_linear(*arguments, self.smoothing)

    def product(self, call: WeightCall, bias: Tensor | None) -> Tensor | None:
        if call.role is not Role.LINEAR:
            return None
        return self._per_token(call.input, self.weight_int8, self.float_scale(), bias, "none")


def _less_output_padding(padding: list[int], output_padding: list[int]) -> list[int]:
    return [amount - i % 2 * output_padding[i // 2] for i, amount in enumerate(padding)]


@saved(
    f"{HAS_WEIGHT} activation in_channels out_channels kernel_size stride dilation "
    "padding_mode pads_first edge_padding zero_padding output_padding channels_last "
    "falls_back"
)
class Int8Conv(Int8Layer):
    pads_first: Final[bool]

    def __init__(self, geometry: ConvGeometry, state: LayerState, *args: Any) -> None:
        super().__init__(state, *args)
        self.out_channels, group_inputs, *self.kernel_size = state.weights.shape
        self.in_channels = group_inputs * geometry.groups
        self.stride, self.dilation = geometry.stride, geometry.dilation
        self.groups, self.padding_mode = geometry.groups, geometry.padding_mode
        self.pads_first = geometry.padding_mode != "zeros"
        self.edge_padding = definitions.pad_order(geometry.padding)
        self.zero_padding = [0 if self.pads_first else amount for amount in geometry.padding]
        self.transposed = geometry.output_padding is not None  # type: ignore[misc]
        self.output_padding = geometry.output_padding or [0] * len(self.stride)
        self.channels_last = state.output_grid is not None or self.reorders

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        output_padding: list[int] | None,
    ) -> Tensor:
        padding = self.zero_padding
        if self.pads_first:
            x = F.pad(x, self.edge_padding, self.padding_mode)
        if self.transposed:
            extra = self.output_padding if output_padding is None else output_padding
            padding = _less_output_padding(padding, extra)
        qparams = self.qparams_for(x, residual)
        window = (self.stride, padding, self.dilation, self.groups)
        if qparams is None:
            image = in_float.real(x, self.input_grid)
            product = definitions.convolved(image, weight, *window, self.transposed).contiguous()
            return self.in_float(product, scale, bias, residual, len(self.stride))
        operands = (x, qparams, weight, scale, bias)
        output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
        geometry = (self.stride, padding, self.dilation, self.groups, self.channels_last)
        if self.debug:
            y = definitions.conv(*operands, *output, *geometry, self.transposed)
        elif self.transposed:
            y = torch.ops.fxq.conv_transpose(*operands, *output, *geometry)
        else:
            y = torch.ops.fxq.conv(*operands, *output, *geometry)
        return self.written(y, residual)

    def product(self, call: WeightCall, bias: Tensor | None) -> Tensor | None:
        """Convolves with qparams for each item, since no observer has seen this call."""
        has_uneven_channels = self.input_grid is not None and self.input_grid.dim() > 1
        if call.role is not Role.CONV or self.transposed or has_uneven_channels:
            return None
        x, rank = call.input, len(self.kernel_size)
        ops: Any = definitions if self.debug else torch.ops.fxq
        x = self.smoothed(x.movedim(1, -1)).movedim(-1, 1)
        stride, dilation = (for_each_axis(call.options[k], rank) for k in ("stride", "dilation"))
        padding = zero_padding(call.options["padding"], self.kernel_size, dilation)
        layer = (self.weight_int8, self.float_scale(), bias, None, None, None, "none", self.engine)
        geometry = (stride, padding, dilation, call.options["groups"])
        channels_last = not x.is_contiguous() and x.movedim(1, -1).is_contiguous()

        def of(item: Tensor) -> Tensor:
            qparams = ops.fitted_qparams(item)
            y = ops.conv(ops.quantize(item, qparams), qparams, *layer, *geometry, channels_last)
            return y.add_((item * 0).sum())  # NaN if the item is not finite

        return torch.cat([of(item) for item in x.split(1)])


@saved("transposed rounds_bias pads_same limit pair_limit per_channel")
class LiveWeights(nn.Module):
    """A layer whose weight changes from call to call, and so is quantized and packed on each."""

    transposed: Final[bool]
    rounds_bias: Final[bool]
    pads_same: Final[bool]

    def __init__(
        self, layer: Int8Layer, limit: int, pair_limit: bool, per_channel: bool, pads_same: bool
    ) -> None:
        super().__init__()
        self.layer, self.transposed = layer, layer.transposed
        self.rounds_bias, self.pads_same = layer.output_grid is not None, pads_same
        self.limit, self.pair_limit, self.per_channel = limit, pair_limit, per_channel

    def forward(
        self,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        residual: Tensor | None = None,
        output_padding: list[int] | None = None,
    ) -> Tensor:
        refuse_gradient(weight)
        weight = weight.detach().float()
        if self.pads_same:  # noqa: SIM102  (TorchScript only skips a plain condition)
            if list(weight.shape[2:]) != self.layer.kernel_size:
                raise InputError("With padding='same', the kernel must have the example's size.")
        if self.transposed:
            weight = swap_channels(weight, self.layer.groups)
        scale = weight.flatten(1).abs().amax(1) / self.limit
        if bias is not None:
            bias = bias.detach().float().expand(len(weight)).contiguous()
            if self.rounds_bias:
                scale = scale.maximum(least_scale_for_bias(bias, self.layer.input_grid[0]))
        qdata, scale = quantize_weight(weight, scale, self.limit, self.pair_limit, self.per_channel)
        return self.layer.run(x, qdata, scale, bias, residual, output_padding)
