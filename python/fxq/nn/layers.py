"""int8 conv and linear, each with its residual add and activation."""

import contextlib
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq.errors import InputError
from fxq.nn.int8 import FloatFormat, FloatWriter
from fxq.nn.stand_in import DequantizedWeight
from fxq.ops import definitions
from fxq.ops.native import forget_packed
from fxq.ops.weights import least_scale_for_bias, quantize_weight, swap_channels


@dataclass(frozen=True)
class LayerState:
    """The buffers of a layer. A grid is absent where the layer reads or writes float."""

    weight_int8: Tensor  # [outputs, inputs / groups, kernel...], for transposed convs too
    weight_scale: Tensor
    bias: Tensor | None
    input_grid: Tensor | None
    residual_grid: Tensor | None
    output_grid: Tensor | None
    # The range before the residual add. fxq does not round there, but other runtimes must.
    inner_grid: Tensor | None


@dataclass(frozen=True)
class ConvGeometry:
    stride: list[int]
    padding: list[int]  # before and after each axis in turn
    dilation: list[int]
    groups: int
    padding_mode: str = "zeros"
    output_padding: list[int] | None = None  # set for a transposed conv


class Int8Layer(FloatWriter):
    """A subclass defines `run`, which takes the weights so that they need not be its own."""

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    transposed: Final[bool] = False

    def __init__(
        self, state: LayerState, activation: str, result: FloatFormat, engine: str, debug: bool
    ) -> None:
        super().__init__(
            result if state.output_grid is None else FloatFormat(result.dtype), debug, **vars(state)
        )
        self.activation, self.engine = activation, engine

    def forward(
        self, x: Tensor, residual: Tensor | None = None, output_padding: list[int] | None = None
    ) -> Tensor:
        return self.run(x, self.weight_int8, self.weight_scale, self.bias, residual, output_padding)

    @property
    def weight(self) -> Tensor:
        """The float weight that the int8 one stands for, with any batch norm folded in."""
        return DequantizedWeight(self, self.float_dtype)

    def as_stored_in_float(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.groups) if self.transposed else weight

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        forget_packed(self.weight_int8)

    def __del__(self) -> None:
        # Otherwise the packed copy would stay until another weight is packed.
        with contextlib.suppress(Exception):
            forget_packed(self.weight_int8)

    def extra_repr(self) -> str:
        shape, output = (
            tuple(self.weight_int8.shape),
            "float" if self.output_grid is None else "uint8",
        )
        return f"weight={shape}, activation={self.activation}, output={output}"


class Int8Linear(Int8Layer):
    """Without an input grid it is dynamic: it takes float, and gives each row a grid of its own."""

    is_dynamic: Final[bool]

    def __init__(self, row_quant_max: int, transposed: bool, state: LayerState, *args: Any) -> None:
        super().__init__(state, *args)
        self.transposed, self.groups = transposed, 1  # type: ignore[misc]
        self.out_features, self.in_features = state.weight_int8.shape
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
            rows = (x, weight, scale, bias, self.activation, self.engine, self.row_quant_max)
            if self.debug:
                y = definitions.dynamic_linear(*rows)
            else:
                y = torch.ops.fxq.dynamic_linear(*rows)
        else:
            output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
            if self.debug:
                y = definitions.linear(x, self.input_grid, weight, scale, bias, *output)
            else:
                y = torch.ops.fxq.linear(x, self.input_grid, weight, scale, bias, *output)
        return self.as_float_was(y)


def output_padding_for(
    given: list[int], output_size: list[int], stride: list[int], reach: list[int]
) -> list[int]:
    """What makes a transposed conv's output this size. `reach` is its size for one input pixel."""
    rank = len(stride)
    wanted, given = output_size[-rank:], given[-rank:]
    extra = [wanted[d] - (given[d] - 1) * stride[d] - reach[d] for d in range(rank)]
    for d, amount in enumerate(extra):
        if not 0 <= amount < stride[d]:
            raise InputError(f"A transposed conv cannot make {wanted} from {given}.")
    return extra


def _less_output_padding(padding: list[int], output_padding: list[int]) -> list[int]:
    return [amount - i % 2 * output_padding[i // 2] for i, amount in enumerate(padding)]


class Int8Conv(Int8Layer):
    pads_first: Final[bool]

    def __init__(self, geometry: ConvGeometry, state: LayerState, *args: Any) -> None:
        super().__init__(state, *args)
        self.out_channels, group_inputs, *self.kernel_size = state.weight_int8.shape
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
        operands = (x, self.input_grid, weight, scale, bias)
        output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
        geometry = (self.stride, padding, self.dilation, self.groups, self.channels_last)
        if self.debug:
            y = definitions.conv(*operands, *output, *geometry, self.transposed)
        elif self.transposed:
            y = torch.ops.fxq.conv_transpose(*operands, *output, *geometry)
        else:
            y = torch.ops.fxq.conv(*operands, *output, *geometry)
        return self.as_float_was(y)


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
        codes, scale = quantize_weight(weight, scale, self.limit, self.pair_limit, self.per_channel)
        return self.layer.run(x, codes, scale, bias, residual, output_padding)
