"""Rounds weights to int8 within the limits that keep every engine's sums exact."""

import torch
import torch.nn.functional as F
from torch import Tensor

PAIR_LIMIT = 128
# The sum of products and the bias may each use half of int32. A little is left for rounding.
_ACCUMULATOR_LIMIT = 0.999 * 2**30
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def _as_pairs(weight: Tensor) -> Tensor:
    """[outputs, pairs, 2], with each output's weights in `[spatial..., in_channel]` order."""
    rows = weight.movedim(1, -1).flatten(1)
    return F.pad(rows, (0, rows.size(1) % 2)).unflatten(1, (-1, 2))


def _from_pairs(pairs: Tensor, like: Tensor) -> Tensor:
    shape = like.movedim(1, -1).shape
    return pairs.flatten(1)[:, : like[0].numel()].reshape(shape).movedim(-1, 1)


def _limit_pairs(pairs: Tensor) -> Tensor:
    """Takes what a pair of rounded weights has over the limit from the two of them alike."""
    total = pairs.sum(-1)
    excess = total - total.clamp(-PAIR_LIMIT, PAIR_LIMIT)
    half = (excess / 2).trunc()
    return pairs - torch.stack([half, excess - half], -1)


def _least_scale_for_sums(pairs: Tensor, scale: Tensor) -> Tensor:
    """The scale at which no input can overflow int32. Only layers of over 33,000 inputs feel it."""
    if pairs[0].numel() * 128 * 255 < _ACCUMULATOR_LIMIT:
        return scale
    while True:
        rounded = (pairs / scale[:, None, None]).round().flatten(1).double()
        worst = 255 * (rounded.abs().sum(1) + rounded.sum(1).abs()) / 2
        if (worst <= _ACCUMULATOR_LIMIT).all():
            return scale
        scale = torch.where(worst > _ACCUMULATOR_LIMIT, scale * 1.05, scale)


def least_scale_for_bias(bias: Tensor, input_scale: Tensor) -> Tensor:
    """The weight scale at which the bias still fits its half of int32."""
    return (bias.double().abs() / (input_scale.double() * _ACCUMULATOR_LIMIT)).float()


def quantize_weight(
    weight: Tensor, scale: Tensor, limit: int, *, pair_limit: bool, per_channel: bool = True
) -> tuple[Tensor, Tensor]:
    """Returns int8 weights within `-limit..limit`, and their scales, none smaller than `scale`."""
    pairs = _as_pairs(weight.float())
    scale = scale.float().expand(len(weight)).clamp(min=SMALLEST_SCALE)
    if pair_limit:
        scale = scale.maximum((pairs / PAIR_LIMIT).sum(-1).abs().amax(1))
    scale = _least_scale_for_sums(pairs, scale)
    if not per_channel:
        scale = scale.max().repeat(len(weight))
    rounded = (pairs / scale[:, None, None]).round().clamp(-limit, limit)
    if pair_limit:
        rounded = _limit_pairs(rounded)
    return _from_pairs(rounded.to(torch.int8), weight).contiguous(), scale.contiguous()
