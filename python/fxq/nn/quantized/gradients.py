"""The gradient of a converted linear layer's input, by which adapters train on a frozen model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Product(torch.autograd.Function):
    """The weight is dequantized in the backward alone, so no float copy of it is ever kept."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, multiply: Callable[[Tensor], Tensor], layer: Any) -> Tensor:
        return multiply(x.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.dtype, ctx.layer = inputs[0].dtype, inputs[2]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.layer.as_stored_in_float(ctx.layer.dequantized())  # with its outputs first
        return dy.to(ctx.dtype) @ weight.to(ctx.dtype), None, None


def with_gradient(x: Tensor, multiply: Callable[[Tensor], Tensor], layer: Any) -> Tensor:
    """Returns `multiply(x)`. The gradient passes straight through any rounding of `x`."""
    return _Product.apply(x, multiply, layer)
