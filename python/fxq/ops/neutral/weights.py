"""The qparams with which training rounds a weight."""

import torch
from torch import Tensor

from fxq.ops.neutral.ranges import LARGEST, as_qparams, divide
from fxq.ops.weights import PAIR_MEAN_LIMIT, SMALLEST_SCALE, as_pairs


def _peak(rows: Tensor) -> Tensor:
    return rows.abs().nan_to_num(0, 0, 0).amax(1)


def weight_qparams(
    weight: Tensor,
    gain: Tensor | None,
    scale: Tensor | None,
    ratio: Tensor | None,
    rounding: Tensor,
    limit: int,
    pair_limit: bool,
    per_channel: bool,
    least_scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the qparams of each row, and its scale once the row is multiplied by `gain`.

    Rounding a row that a norm's gain is folded into gives the same integers as rounding the row
    on a scale that is divided by the gain. Doing the latter never divides by a gain of zero.
    A row's own `scale` covers its largest weight unless it is given, and `ratio` multiplies it.
    """
    weight = weight.float()
    peak = _peak(weight.flatten(1))
    own = divide(peak, limit) if scale is None else scale.where(peak > 0, 0)
    if ratio is not None:
        own = own * ratio
    if pair_limit:
        halves = as_pairs(weight)[:, : weight[0].numel() // 2] * 0.5
        means = torch.cat([halves[..., 0] + halves[..., 1], torch.zeros_like(peak)[:, None]], 1)
        own = own.maximum(divide(_peak(means), PAIR_MEAN_LIMIT))
    own = own.clamp(SMALLEST_SCALE, LARGEST)
    size = torch.ones_like(own) if gain is None else gain.abs()
    needed = own * size
    folded = (needed if per_channel else needed.amax().expand_as(needed)).clamp(min=least_scale)
    step = torch.where((folded > needed) & (size > 0), (folded / size).clamp(max=LARGEST), own)
    return as_qparams(
        step, torch.zeros_like(step), -limit, limit, rounding != 0
    ), folded.contiguous()
