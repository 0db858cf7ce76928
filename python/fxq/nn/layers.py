"""int8 conv and linear, each with its residual add and activation."""

import contextlib
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.nn.int8 import Int8Module
from fxq.nn.stand_in import DequantizedWeight
from fxq.ops import definitions
from fxq.ops.native import forget_packed


@dataclass(frozen=True)
class LayerState:
    """The buffers of a layer. A grid is absent where the layer reads or writes float."""

    weight_int8: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input_grid: Tensor
    residual_grid: Tensor | None
    output_grid: Tensor | None
    # The range before the residual add. fxq does not round there, but other runtimes must.
    inner_grid: Tensor | None


@dataclass(frozen=True)
class FloatFormat:
    """The tensor that float gave at this point, for a layer that writes float."""

    dtype: torch.dtype = torch.float32
    dim_order: tuple[int, ...] = ()  # outermost first; empty if contiguous


@dataclass(frozen=True)
class ConvGeometry:
    stride: list[int]
    padding: list[int]  # before and after each axis in turn
    dilation: list[int]
    groups: int
    padding_mode: str


def _in_order(y: Tensor, dim_order: list[int]) -> Tensor:
    if y.dim() != len(dim_order):
        return y
    inverse = [dim_order.index(dim) for dim in range(y.dim())]
    return y.permute(dim_order).contiguous().permute(inverse)


class Int8Layer(Int8Module):
    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    casts: Final[bool]
    reorders: Final[bool]

    def __init__(
        self, state: LayerState, activation: str, result: FloatFormat, engine: str, debug: bool
    ) -> None:
        super().__init__(debug, **vars(state))
        self.activation, self.engine = activation, engine
        self.float_dtype, self.dim_order = result.dtype, list(result.dim_order)
        self.casts = state.output_grid is None and result.dtype != torch.float32
        self.reorders = state.output_grid is None and bool(result.dim_order)

    @property
    def weight(self) -> Tensor:
        """The float weight that the int8 one stands for, with any batch norm folded in."""
        return DequantizedWeight(self, self.float_dtype)

    def _as_float_was(self, y: Tensor) -> Tensor:
        if self.casts:
            y = y.to(self.float_dtype)
        if self.reorders:
            y = _in_order(y, self.dim_order)
        return y

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        forget_packed(self.weight_int8)

    def __del__(self) -> None:
        # Otherwise the packed copy would stay until another weight is packed.
        with contextlib.suppress(Exception):
            forget_packed(self.weight_int8)

    def extra_repr(self) -> str:
        output = "float" if self.output_grid is None else "uint8"
        return (
            f"weight={tuple(self.weight_int8.shape)}, activation={self.activation}, output={output}"
        )


class Int8Linear(Int8Layer):
    def __init__(self, state: LayerState, *args: Any) -> None:
        super().__init__(state, *args)
        self.out_features, self.in_features = state.weight_int8.shape

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        operands = (x, self.input_grid, self.weight_int8, self.weight_scale, self.bias)
        output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
        if self.debug:
            y = definitions.linear(*operands, *output)
        else:
            y = torch.ops.fxq.linear(*operands, *output)
        return self._as_float_was(y)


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
        self.channels_last = state.output_grid is not None or self.reorders

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.pads_first:
            x = F.pad(x, self.edge_padding, self.padding_mode)
        operands = (x, self.input_grid, self.weight_int8, self.weight_scale, self.bias)
        output = (residual, self.residual_grid, self.output_grid, self.activation, self.engine)
        geometry = (self.stride, self.zero_padding, self.dilation, self.groups, self.channels_last)
        if self.debug:
            y = definitions.conv(*operands, *output, *geometry)
        else:
            y = torch.ops.fxq.conv(*operands, *output, *geometry)
        return self._as_float_was(y)
