"""Fake quantization, and its straight-through and LSQ gradients.

A mask has one bit for each element of the result, in memory order, with the first in the lowest
bit. It is set where the gradient passes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import is_in_backward
from fxq.ops.definitions import quantize_per_token
from fxq.ops.neutral import ranges


class _Rounded(NamedTuple):
    y: Tensor
    active: Tensor  # x after the activation
    inside: Tensor  # it is not clipped
    passes: Tensor


def _rounded(x: Tensor, qparams: Tensor, axis: int | None, activation: str) -> _Rounded:
    shape = [-1 if axis is not None and d == axis % x.dim() else 1 for d in range(x.dim())]
    scale, zero_point, first, last = (qparams[:, i].reshape(shape) for i in range(4))
    x, (low, high) = x.float(), ranges.BOUNDS[activation]
    active = x if activation == "none" else x.clamp(low, high)
    steps = (active * scale.reciprocal()).round()
    kept = steps.clamp(first - zero_point, last - zero_point)
    inside = (kept == steps) | (scale == 0)
    y = torch.where(scale == 0, active, kept * scale)
    return _Rounded(y, active, inside, inside & (x > low) & (x < high))


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda d: -strides[d])


def empty_in_order(like: Tensor, order: Sequence[int]) -> Tensor:
    strides = [0] * len(order)
    stride: Any = 1
    for d in reversed(order):
        strides[d], stride = stride, stride * torch.sym_max(1, like.size(d))
    return like.new_empty_strided(like.shape, strides)


def _bit_values(like: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=like.device)).to(torch.uint8)


def fake_quantize(
    x: Tensor,
    qparams: Tensor,
    ratio: Tensor | None,
    axis: int | None,
    activation: str,
    masked: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the result and its mask, which is empty if the backward needs none.

    `ratio` is a factor that the scales already have in them, and is there to get its gradient. With
    neither that nor `masked`, the whole gradient passes.
    """
    rounded = _rounded(x, qparams, axis, activation)
    y = torch.empty_like(x).copy_(rounded.y)
    if not masked or ratio is not None:
        return y, x.new_empty(0, dtype=torch.uint8)
    bits = rounded.passes.permute(_memory_order(y.stride())).reshape(-1).to(torch.uint8)
    groups = F.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
    return y, (groups * _bit_values(x)).sum(1, dtype=torch.uint8)


def observe_fake_quantize(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    seen: Tensor,
    skipped: Tensor,
    observing: Tensor | None,
    rounding: Tensor,
    ratio: Tensor | None,
    axis: int | None,
    averaging: float | None,
    quant_min: int,
    quant_max: int,
    symmetric: bool,
    least_scale: float,
    activation: str,
    residual: Tensor | None = None,
    round_with: Callable[..., tuple[Tensor, Tensor]] = fake_quantize,
) -> tuple[Tensor, Tensor, Tensor]:
    """Moves the range, and fake-quantizes. Returns the result, the mask and the qparams."""
    if residual is not None:
        x = torch.empty_like(x).copy_(x + residual)
    if observing is not None and x.numel() and not is_in_backward():
        state = (min_val, max_val, seen, skipped)
        ranges.take_in(ranges.measure(x.detach(), axis), state, averaging, observing, activation)
    low, high = ranges.current_range(min_val, max_val, seen)
    rule = ranges.QParamsRule(quant_min, quant_max, symmetric, least_scale)
    used = (low <= high) & (rounding != 0)
    scale, zero_point = ranges.choose_qparams(
        low, high, rule, None if ratio is None else ratio.detach()
    )
    qparams = ranges.as_qparams(scale, zero_point, quant_min, quant_max, used)
    return *round_with(x, qparams, ratio, axis, activation, True), qparams


def round_per_token(
    x: Tensor, smoothing: Tensor | None, rounding: Tensor, quant_max: int
) -> Tensor:
    """What a dynamic layer makes of its input. The whole gradient passes."""
    if not x.numel():
        return x.new_empty(x.shape)
    smoothed = x if smoothing is None else x.float() * smoothing
    y = torch.mul(*quantize_per_token(smoothed, quant_max))
    y = y if smoothing is None else y / smoothing
    return x.new_empty(x.shape).copy_(y.where(rounding.reshape(()) != 0, x.float()))


def masked_gradient(dy: Tensor, mask: Tensor, order: Sequence[int]) -> Tensor:
    """The straight-through gradient. `order` has the result's dimensions, outermost first."""
    bits = ((mask[:, None] & _bit_values(mask)) != 0).reshape(-1)[: dy.numel()]
    back = [order.index(d) for d in range(dy.dim())]
    passes = bits.reshape([dy.size(d) for d in order]).permute(back)
    return empty_in_order(dy, order).copy_(dy.where(passes, 0))


def learned_gradient(
    dy: Tensor, x: Tensor, qparams: Tensor, axis: int | None, activation: str
) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, and of the logarithm of each scale, as in LSQ (Esser et al. 2020)."""
    rounded = _rounded(x, qparams, axis, activation)
    slope = rounded.y - rounded.active.where(rounded.inside, 0)
    sums = ranges.by_channel(dy.float() * slope, axis).sum(1).where(qparams[:, 0] != 0, 0)
    return torch.empty_like(x).copy_(dy.where(rounded.passes, 0)), sums
