"""A stack of matrices in one parameter, as a mixture of experts keeps them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxq.nn.quantized.base import FloatFormat
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.saved import HAS_WEIGHT, saved
from fxq.ops.weight_calls import Role, WeightCall


@saved(HAS_WEIGHT)
class Experts(WeightedLayer):
    """A linear layer for each. Python code picks one by index, or calls `grouped_mm` or `bmm`."""

    layers: Any

    def __init__(self, layers: list[WeightedLayer]) -> None:
        first = layers[0]
        super().__init__(first.weight_dtype, FloatFormat(first.float_dtype), first.debug)
        self.layers, self.transposed = nn.ModuleList(layers), first.transposed  # type: ignore[misc]

    def qdata(self) -> Tensor:
        return self.layers[0].qdata()

    def stored_shape(self) -> tuple[int, ...]:
        return len(self.layers), *self.layers[0].stored_shape()

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        return torch.stack([layer.dequantized() for layer in self.layers])

    def serve(self, call: WeightCall) -> Tensor | None:
        if call.role is not Role.LINEAR:
            return None
        shape = (*call.input.shape[:-1], call.weight.size(2))
        result, start = call.input.new_zeros(shape).flatten(0, -2), 0
        for layer, rows in zip(self.layers, call.rows_by_expert(), strict=True):
            if len(rows):
                result[start : start + len(rows)] = layer.serve(replace(call, input=rows))
            start += len(rows)
        return result.view(shape)
