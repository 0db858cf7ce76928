"""A stack of matrices in one parameter, as a mixture of experts keeps them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxq.nn.quantized.elementwise import FloatFormat
from fxq.nn.quantized.weighted import WeightHolder
from fxq.ops.weight_calls import WeightCall


class Experts(WeightHolder):
    """A linear layer for each. Python code picks one by index, or calls `grouped_mm`."""

    layers: Any

    def __init__(self, layers: list[WeightHolder]) -> None:
        first = layers[0]
        super().__init__(first.weight_dtype, FloatFormat(first.float_dtype), first.debug)
        self.layers, self.transposed = nn.ModuleList(layers), first.transposed  # type: ignore[misc]

    def codes(self) -> Tensor:
        return self.layers[0].codes()

    def stored_shape(self) -> tuple[int, ...]:
        return len(self.layers), *self.layers[0].stored_shape()

    def dequantized(self, gain: Tensor | None = None) -> Tensor:
        return torch.stack([layer.dequantized() for layer in self.layers])

    def serve(self, use: WeightCall) -> Tensor | None:
        if "offs" not in use.options:
            return None
        ends = use.options["offs"].tolist()
        result = use.input.new_zeros(len(use.input), use.weight.size(2))
        for layer, start, end in zip(self.layers, [0, *ends[:-1]], ends, strict=True):
            if start < end:
                result[start:end] = layer.serve(replace(use, input=use.input[start:end]))
        return result
