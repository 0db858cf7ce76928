"""Chooses how much of a tensor's range to keep, which is where a learned scale starts."""

import math

import torch
from torch import Tensor

from fxq.ops.devices import library
from fxq.ops.lazy_devices import add_plain_op
from fxq.ops.neutral import ranges

_FRACTIONS = [0.9**n for n in range(30)]
_SAMPLE = 1 << 16  # values of each channel


def least_error_range(
    x: Tensor, axis: int | None, rule: ranges.GridRule, activation: str = "none"
) -> Tensor:
    """`[channels, (low, high)]`: the fraction of the finite range that rounds with least error."""
    return torch.ops.fxq.least_error_range(x.detach(), axis, *rule, activation)


def _search(x: Tensor, axis: int | None, *options: object) -> Tensor:
    *fields, activation = options
    rule, bounds = ranges.GridRule(*fields), ranges.BOUNDS[str(activation)]  # type: ignore[arg-type]
    rows = ranges.by_channel(x, axis)
    low, high, _ = ranges.measure(rows, 0)
    found = low <= high
    ends = torch.stack([low, high], 1).clamp(*bounds).where(found[:, None], math.nan)
    # An odd step does not keep in time with the sizes of images.
    sample = rows[:, :: rows.size(1) // _SAMPLE | 1].float().nan_to_num(0, 0, 0).clamp(*bounds)
    best, least = ends, torch.full_like(low, math.inf)
    for fraction in _FRACTIONS:
        tried = ends * fraction
        scale, zero_point = ranges.qparams(tried[:, 0], tried[:, 1], rule)
        grid = ranges.as_grid(scale, zero_point, rule.quant_min, rule.quant_max, found)
        rounded, _ = torch.ops.fxq.fake_quantize(sample, grid, None, 0, "none", False)
        error = torch.linalg.vector_norm(rounded - sample, dim=1)
        best, least = tried.where((error < least)[:, None], best), error.minimum(least)
    return best


def _shape(x: Tensor, axis: int | None, *_: object) -> Tensor:
    return x.new_empty((1 if axis is None else x.size(axis), 2), dtype=torch.float32)


# It is an op so that torch.compile does not unroll the search.
library.define(
    "least_error_range(Tensor x, int? axis, int quant_min, int quant_max, bool symmetric, "
    "float least_scale, str activation) -> Tensor"
)
library.impl("least_error_range", _search, "CompositeExplicitAutograd")
add_plain_op("least_error_range", _search)
torch.library.register_fake("fxq::least_error_range", _shape, lib=library)
