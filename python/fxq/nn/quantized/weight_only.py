"""Layers that round their weights alone. Their kernels read the buffers as they are stored."""

from typing import Final

import torch
from torch import Tensor

from fxq.formats.base import FORMATS
from fxq.nn.quantized.base import FloatFormat, needs_gradient
from fxq.nn.quantized.weighted import QuantizedWeight, WeightedLayer
from fxq.nn.saved import HAS_WEIGHT, saved
from fxq.ops.weight_calls import Role, WeightCall


class WeightOnly(WeightedLayer):
    is_packed: Final[bool]

    def __init__(self, rounded: QuantizedWeight, result: FloatFormat, debug: bool) -> None:
        packed, format = rounded.packed, rounded.format
        buffers = {
            "weight_int4" if format.bits < 8 else "weight_int8": packed.qdata,
            "weight_scale": packed.scale,
            "weight_zero_point": packed.zero_point,
            "bias": rounded.bias,
            "smoothing": rounded.smoothing,
        }
        super().__init__(rounded.dtype, result, debug, **buffers)
        self.is_packed, self.shape = format.bits < 8, list(rounded.shape)
        self.group_size = format.group_size
        self.set_format(format.name)

    def set_format(self, name: str) -> None:
        """Binds the format's kernels as attributes, which is how TorchScript can call them."""
        self.format, self.linear, self.lookup = name, FORMATS[name].linear, FORMATS[name].lookup

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("linear", "lookup")}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.set_format(self.format)

    def qdata(self) -> Tensor:
        return self.weight_int4 if self.is_packed else self.weight_int8

    def operands(self) -> list[Tensor | None]:
        state = (self.qdata(), self.weight_scale, self.weight_zero_point, self.bias)
        tensors: list[Tensor | None] = [state[0], state[1], state[2], state[3]]
        return tensors

    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[:: -1 if self.transposed else 1])

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        weight = self.rows(torch.arange(self.shape[0], device=self.weight_scale.device))
        return self.as_stored_in_float(weight if gain is None else weight / gain.unsqueeze(1))

    def rows(self, ids: Tensor) -> Tensor:
        state = (self.qdata(), self.weight_scale, self.weight_zero_point)
        return self.smoothed(self.lookup(*state, self.shape, ids))

    def multiply(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        weights = self.operands()
        weights[3] = bias
        return self.linear(
            self.smoothed(x), weights, self.shape, self.group_size, activation, self.debug
        )

    def product(self, call: WeightCall, bias: Tensor | None) -> Tensor | None:
        return self.multiply(call.input, bias, "none") if call.role is Role.LINEAR else None

    def extra_repr(self) -> str:
        return f"weight={tuple(self.shape)}, format={self.format}, group_size={self.group_size}"


@saved(f"{HAS_WEIGHT} activation in_features out_features is_packed shape group_size")
class WeightOnlyLinear(WeightOnly):
    def __init__(
        self,
        rounded: QuantizedWeight,
        transposed: bool,
        activation: str,
        result: FloatFormat,
        debug: bool,
    ) -> None:
        super().__init__(rounded, result, debug)
        self.transposed, self.activation = transposed, activation  # type: ignore[misc]
        self.out_features, self.in_features = rounded.shape

    def forward(self, x: Tensor) -> Tensor:
        if needs_gradient(x):
            return self.as_float_was(self.in_training(x, self.bias, self.activation), True)
        return self.as_float_was(self.multiply(x, self.bias, self.activation), True)


@saved(f"{HAS_WEIGHT} is_packed shape group_size num_embeddings embedding_dim padding_idx")
class WeightOnlyEmbedding(WeightOnly):
    def __init__(self, rounded: QuantizedWeight, padding_idx: int | None, debug: bool) -> None:
        super().__init__(rounded, FloatFormat(rounded.dtype), debug)
        self.num_embeddings, self.embedding_dim = rounded.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return self.as_float_was(self.rows(input))
