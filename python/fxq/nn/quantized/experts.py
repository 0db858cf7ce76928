"""A stack of matrices in one parameter, as a mixture of experts keeps them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxq.nn.quantized.base import FloatFormat
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.saved import HAS_WEIGHT, saved
from fxq.ops.weight_calls import WeightCall


@saved(HAS_WEIGHT)
class Experts(WeightedLayer):
    """A linear layer for each. Python code picks one by index, or calls `grouped_mm`."""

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
        if "offs" not in call.options:
            return None
        ends = call.options["offs"].tolist()
        result = call.input.new_zeros(len(call.input), call.weight.size(2))
        for layer, start, end in zip(self.layers, [0, *ends[:-1]], ends, strict=True):
            if start < end:
                result[start:end] = layer.serve(replace(call, input=call.input[start:end]))
        return result
