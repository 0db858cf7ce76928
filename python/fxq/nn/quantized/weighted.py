"""The base of every module that holds a quantized weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import StateDict, buffers_of
from fxq.formats.base import FORMATS, Packed, WeightFormat
from fxq.nn.quantized.base import FloatFormat, FloatWriter
from fxq.nn.quantized.gradients import with_gradient
from fxq.nn.quantized.tensor_subclass import DequantizedWeight
from fxq.ops import definitions, in_float
from fxq.ops.weight_calls import Role, WeightCall
from fxq.ops.weights import per_input, per_output, swap_channels


@dataclass(frozen=True)
class QuantizedWeight:
    """A layer's weights as its kernels take them."""

    format: WeightFormat
    dtype: torch.dtype  # of the float weight
    shape: tuple[int, ...]  # [outputs, inputs / groups, kernel...], for transposed convs too
    packed: Packed
    bias: Tensor | None = None
    smoothing: Tensor | None = None  # what each input channel is multiplied by
    gain: Tensor | None = None  # what each output channel has been multiplied by


class WeightedLayer(FloatWriter):
    """Holds a quantized weight, with the outputs first however float stored it.

    It stands for the float weight with each input divided by its `smoothing`, and each output
    multiplied by its `output_gain`.
    """

    __jit_unused_properties__ = ["weight"]  # noqa: RUF012
    transposed: Final[bool] = False
    format = "int8"  # its name in `FORMATS`
    _FOLLOW_THE_STATE = tuple[str, ...](("bias", "smoothing", "output_gain"))

    def __init__(
        self, weight_dtype: torch.dtype, result: FloatFormat, debug: bool, **buffers: Tensor | None
    ) -> None:
        super().__init__(result, debug, **{"smoothing": None, "output_gain": None, **buffers})
        self.weight_dtype, self.groups = weight_dtype, 1
        self.source = ""  # the path of the float weight in the user's model
        self.place = ("", 0)  # the path of its graph, and where in that the float layer was
        self.has_norm = False  # a batch norm is folded into it
        # Models ask `next(self.parameters())` for their device and dtype.
        self.like_float = nn.Parameter(torch.empty(0, dtype=weight_dtype), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, with any batch norm folded in."""
        return DequantizedWeight(self)

    def as_stored_in_float(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.groups) if self.transposed else weight

    def qdata(self) -> Tensor:
        return self.weight_int8

    def operands(self) -> list[Tensor | None]:
        """The weight as a `Packed`, and then the bias."""
        tensors: list[Tensor | None] = [self.weight_int8, self.weight_scale, None, self.bias]
        return tensors

    def unpacked(self) -> tuple[Tensor, Tensor]:
        """Returns the weight's integers and scales, as `WeightFormat.unpack` gives them."""
        packed = Packed(self.qdata(), self.weight_scale, buffers_of(self).get("weight_zero_point"))
        return FORMATS[self.format].unpack(packed, self.stored_shape()[-self.transposed])

    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.as_stored_in_float(self.weight_int8.to("meta")).shape)

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        """Returns the float32 weight as float stored it, each output divided by its `gain`."""
        qdata, scale = self.weight_int8, self.float_scale()
        weight = qdata * per_output(scale if gain is None else scale / gain, qdata)
        if self.smoothing is not None:
            weight *= per_input(self.smoothing, weight, slice(None))
        return self.as_stored_in_float(weight)

    def float_scale(self) -> Tensor:
        """The scale that gives float's own outputs."""
        gain = self.output_gain
        return self.weight_scale if gain is None else self.weight_scale / gain

    def smoothed(self, x: Tensor) -> Tensor:
        """Multiplies the last dimension of `x` by the smoothing."""
        return x if self.smoothing is None else x * self.smoothing

    def rows(self, ids: Tensor) -> Tensor:
        """The float32 weights of these outputs. No others are read."""
        return self.smoothed(definitions.embedding(ids, self.weight_int8, self.weight_scale))

    def product(self, call: WeightCall, bias: Tensor | None) -> Tensor | None:
        """The float32 result of a linear or conv call, if this layer has a kernel for it."""
        raise NotImplementedError

    @torch.jit.unused
    def in_training(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        """A linear layer without ranges, in float32, with a gradient for `x` and `bias`."""

        def multiply(rows: Tensor) -> Any:
            return self.product(WeightCall(Role.LINEAR, F.linear, rows, rows), None)

        y = with_gradient(x, multiply, self)
        return in_float.activate(y if bias is None else y + bias, activation)

    def serve(self, call: WeightCall) -> Tensor | None:
        """The result of a call that Python code makes with this weight."""
        if call.role is not Role.TABLE:
            return self.product(call, None if call.bias is None else call.bias.float().contiguous())
        if call.function is F.embedding:
            return self.rows(call.input)
        ids, positions = call.input.unique(return_inverse=True)
        options, rows = dict(call.options), self.rows(ids).to(self.weight_dtype)
        if (padding := options.get("padding_idx")) is not None:
            found = (ids == padding % self.stored_shape()[0]).nonzero()
            options["padding_idx"] = int(found) if len(found) else None
        return call.function(positions.to(call.input.dtype), rows, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        self.like_float.data = self.like_float.to(self.weight_dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: StateDict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}like_float"]

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: object) -> None:
        super()._load_from_state_dict(
            {**state, f"{prefix}like_float": self.like_float}, prefix, *args
        )
