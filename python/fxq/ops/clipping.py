"""Chooses how much of a tensor's range to keep, which is where a learned scale starts."""

import math
from typing import Any

import torch
from torch import Tensor

from fxq.ops.devices import library
from fxq.ops.lazy_devices import add_above_the_layer
from fxq.ops.neutral import ranges

_FRACTIONS = [0.9**n for n in range(30)]
_SAMPLE = 1 << 16  # values of each channel


def best_fraction(
    x: Tensor,
    axis: int | None,
    rule: ranges.QParamsRule,
    activation: str = "none",
    done: Tensor | None = None,
) -> Tensor:
    """Finds the fraction of each channel's range that gives it the least squared error.

    `done` is a flag on the CPU, which this sets. If it was set, the result is NaN at no cost.
    """
    return torch.ops.fxq.best_fraction(x.detach(), axis, done, activation, *rule)


def _unknown(x: Tensor, axis: int | None, *_: object) -> Tensor:
    return x.new_full((1 if axis is None else x.size(axis),), math.nan, dtype=torch.float32)


def _search(
    x: Tensor, axis: int | None, done: Tensor | None, activation: str, *fields: Any
) -> Tensor:
    best = _unknown(x, axis)
    if done is not None:
        if done:
            return best
        done.fill_(True)
    rule, bounds = ranges.QParamsRule(*fields), ranges.BOUNDS[activation]
    rows = ranges.by_channel(x, axis)
    low, high, _ = ranges.measure(rows, 0)
    found, low, high = low <= high, low.clamp(*bounds), high.clamp(*bounds)
    # An odd step does not keep in time with the sizes of images.
    sample = rows[:, :: rows.size(1) // _SAMPLE | 1].float().nan_to_num(0, 0, 0).clamp(*bounds)
    least = torch.full_like(low, math.inf)
    for fraction in _FRACTIONS:
        scale, zero_point = ranges.choose_qparams(low * fraction, high * fraction, rule)
        qparams = ranges.as_qparams(scale, zero_point, rule.quant_min, rule.quant_max, found)
        rounded, _ = torch.ops.fxq.fake_quantize(sample, qparams, None, 0, "none", False)
        error = torch.linalg.vector_norm(rounded - sample, dim=1)
        best, least = best.masked_fill(error < least, fraction), error.minimum(least)
    return best


# It is an op so that torch.compile does not unroll the search.
library.define(
    "best_fraction(Tensor x, int? axis, Tensor(a!)? done, str activation, int quant_min, "
    "int quant_max, bool symmetric, float least_scale) -> Tensor"
)
library.impl("best_fraction", _search, "CompositeExplicitAutograd")
add_above_the_layer("best_fraction", _search)
torch.library.register_fake("fxq::best_fraction", _unknown, lib=library)
