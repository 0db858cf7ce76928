"""Layers that round their weights alone. Their kernels read the buffers as they are stored."""

from typing import Final

import torch
from torch import Tensor

from fxq.nn.holder import Rounded, WeightHolder
from fxq.nn.int8 import FloatFormat, warn_of_lost_gradient
from fxq.nn.weight_use import Role, WeightUse
from fxq.ops import definitions, nibbles


class _WeightOnly(WeightHolder):
    is_packed: Final[bool]

    def __init__(self, rounded: Rounded, result: FloatFormat, debug: bool) -> None:
        is_packed = rounded.zero_point is not None
        buffers = {
            "weight_int4" if is_packed else "weight_int8": rounded.codes,
            "weight_scale": rounded.scale,
            "weight_zero_point": rounded.zero_point,
            "bias": rounded.bias,
            "smoothing": rounded.smoothing,
        }
        super().__init__(rounded.dtype, result, debug, **buffers)
        self.is_packed, self.shape = is_packed, list(rounded.shape)
        words = rounded.codes.size(1) // rounded.scale.size(1) if is_packed else 0
        self.group_size = words * nibbles.WORD

    def codes(self) -> Tensor:
        return self.weight_int4 if self.is_packed else self.weight_int8

    def operands(self) -> list[Tensor | None]:
        tensors: list[Tensor | None] = [
            self.codes(),
            self.weight_scale,
            self.weight_zero_point,
            self.bias,
        ]
        return tensors

    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[:: -1 if self.transposed else 1])

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        weight = self.rows(torch.arange(self.shape[0]))
        return self.as_stored_in_float(weight if gain is None else weight / gain.unsqueeze(1))

    def rows(self, ids: Tensor) -> Tensor:
        if self.is_packed:
            # This raises for an id out of range, which might otherwise land in the padding.
            flat = ids.flatten()
            flat = flat + flat.new_zeros(1).expand(self.shape[0]).index_select(0, flat)
            state = (self.weight_int4, self.weight_scale, self.weight_zero_point)
            rows = nibbles.dequantize_rows(*state, flat, self.shape[1])
            return self.smoothed(rows).reshape(list(ids.shape) + self.shape[1:]).contiguous()
        else:  # noqa: RET505  (TorchScript only skips a branch)
            return self.smoothed(definitions.embedding(ids, self.weight_int8, self.weight_scale))

    def multiply(self, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        x = self.smoothed(x)
        if self.is_packed:
            state = (self.weight_int4, self.weight_scale, self.weight_zero_point)
            arguments = (x, *state, self.shape, self.group_size, bias, activation)
            if self.debug:
                return definitions.weight_only_4(*arguments)
            return torch.ops.fxq.weight_only_4(*arguments)
        else:  # noqa: RET505
            plain = (x, self.weight_int8, self.weight_scale, bias, activation)
            if self.debug:
                return definitions.weight_only_8(*plain)
            return torch.ops.fxq.weight_only_8(*plain)

    def product(self, use: WeightUse, bias: Tensor | None) -> Tensor | None:
        return self.multiply(use.input, bias, "none") if use.role is Role.LINEAR else None

    def extra_repr(self) -> str:
        bits = f"4, group_size={self.group_size}" if self.is_packed else "8"
        return f"weight={tuple(self.shape)}, bits={bits}"


class WeightOnlyLinear(_WeightOnly):
    def __init__(
        self, rounded: Rounded, transposed: bool, activation: str, result: FloatFormat, debug: bool
    ) -> None:
        super().__init__(rounded, result, debug)
        self.transposed, self.activation = transposed, activation  # type: ignore[misc]
        self.out_features, self.in_features = rounded.shape

    def forward(self, x: Tensor) -> Tensor:
        warn_of_lost_gradient(x)
        return self.as_float_was(self.multiply(x, self.bias, self.activation), True)


class WeightOnlyEmbedding(_WeightOnly):
    def __init__(self, rounded: Rounded, padding_idx: int | None, debug: bool) -> None:
        super().__init__(rounded, FloatFormat(rounded.dtype), debug)
        self.num_embeddings, self.embedding_dim = rounded.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return self.as_float_was(self.rows(input))
