"""The range of a min-max observer: how a batch moves it, and the qparams that cover it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxq._torch import is_in_backward

LARGEST = torch.finfo(torch.float32).max
BOUNDS = {"none": (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


class Batch(NamedTuple):
    """The finite values of each channel, with low > high where there are none."""

    low: Tensor
    high: Tensor
    skipped: Tensor


class QParamsRule(NamedTuple):
    quant_min: int
    quant_max: int
    symmetric: bool
    least_scale: float


def divide(x: Tensor, by: float) -> Tensor:
    return x / x.new_full((), by)


def by_channel(x: Tensor, axis: int | None) -> Tensor:
    return x.reshape(1, -1) if axis is None else x.movedim(axis, 0).unsqueeze(-1).flatten(1)


def measure(x: Tensor, axis: int | None) -> Batch:
    x = x.float()
    others = [d for d in range(x.dim()) if axis is None or d != axis % x.dim()]
    low, high = x.nan_to_num(*[math.inf] * 3), x.nan_to_num(*[-math.inf] * 3)
    skipped = (low == math.inf).sum()
    if others:
        low, high = low.amin(others), high.amax(others)
    return Batch(low.reshape(-1), high.reshape(-1), skipped)


def current_range(min_val: Tensor, max_val: Tensor, seen: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each channel's ends, with low > high where it has none.

    With `seen`, the state starts at zeros and not at infinities, and `seen` goes from 0 to 1 with
    the first data. So the quotient stays right if all three are averaged over a run.
    """
    low, high = (min_val, max_val) if seen is None else (min_val / seen, max_val / seen)
    known = low <= high if seen is None else (low <= high) & (seen > 0)
    return low.where(known, math.inf).reshape(-1), high.where(known, -math.inf).reshape(-1)


def take_in(
    batch: Batch,
    state: tuple[Tensor, Tensor, Tensor | None, Tensor],
    averaging: float | None,
    enabled: Tensor | None,
    activation: str = "none",
) -> None:
    min_val, max_val, seen, skipped = state
    old_low, old_high = current_range(min_val, max_val, seen)
    counts = batch.low <= batch.high
    if enabled is not None:
        counts = counts & (enabled != 0)
    ends = (
        (min_val, old_low, batch.low, torch.minimum),
        (max_val, old_high, batch.high, torch.maximum),
    )
    for buffer, old, found, widen in ends:
        found = found.clamp(*BOUNDS[activation])
        new = widen(old, found)
        if averaging is not None:
            new = torch.where(old_low <= old_high, old + (averaging * found - averaging * old), new)
        buffer.copy_(new.where(counts, buffer).reshape(buffer.shape))
    if seen is not None:
        seen.masked_fill_(counts.reshape(seen.shape), 1)
    skipped += batch.skipped if enabled is None else batch.skipped * (enabled != 0).reshape(())


def observe_min_max(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    skipped: Tensor,
    axis: int | None,
    averaging: float | None,
    seen: Tensor | None,
    enabled: Tensor | None,
) -> None:
    if x.numel() and (enabled is None or not is_in_backward()):
        take_in(measure(x, axis), (min_val, max_val, seen, skipped), averaging, enabled)


def choose_qparams(
    low: Tensor, high: Tensor, rule: QParamsRule, ratio: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Scales and zero points that cover these ranges and zero. `ratio` multiplies the scales."""
    first, last, symmetric, least = rule
    low, high, middle = low.clamp(max=0), high.clamp(min=0), (first + last + 1) // 2
    if symmetric:
        scale = divide(torch.maximum(-low, high), max(1, last - middle))
    else:
        scale = divide(high * 0.5 - low * 0.5, (last - first) / 2)  # halves cannot overflow
    # Empty and all-zero data say nothing, and any qparams hold them equally well.
    scale = torch.where(scale > 0, scale.clamp(least, LARGEST), 1.0)
    if symmetric:
        zero_point = torch.full_like(scale, middle)
    else:
        zero_point = (first - low / scale).round().clamp(first, last)
    return (scale if ratio is None else (scale * ratio).clamp(least, LARGEST)), zero_point


def as_qparams(scale: Tensor, zero_point: Tensor, first: int, last: int, used: Tensor) -> Tensor:
    """Stacks `[scale, zero_point, quant_min, quant_max]` by channel. Scale 0 rounds nothing."""
    limits = (torch.full_like(scale, end) for end in (first, last))
    return torch.stack([scale.where(used, 0.0), zero_point, *limits], 1)
