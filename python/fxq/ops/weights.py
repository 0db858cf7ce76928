"""Rounds weights to int8 within the limits that keep every engine's sums exact.

Constants come in as default arguments, which is how TorchScript can read them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PAIR_LIMIT = 128
# Scales keep the mean of a pair within this many steps. At 64, both could round up and pass 128.
PAIR_MEAN_LIMIT = 127.99 / 2
# The sum of products and the bias may each use half of int32. A little is left for rounding.
_ACCUMULATOR_LIMIT = 0.999 * 2**30
SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Swaps a transposed conv's `[in, out / groups, ...]` and `[out, in / groups, ...]`."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def per_output(values: Tensor, weight: Tensor) -> Tensor:
    """One value for each output channel, shaped to broadcast against `weight`."""
    return values.reshape([-1] + [1] * (weight.dim() - 1))


def for_outputs(by_group: Tensor, outputs: int, at: slice) -> Tensor:
    """Picks these outputs' rows from a row for each group. A single row serves all."""
    if len(by_group) == 1:
        return by_group
    return by_group[torch.arange(outputs, device=by_group.device)[at] // (outputs // len(by_group))]


def per_input(values: Tensor, weight: Tensor, at: slice) -> Tensor:
    """One value for each input channel, shaped to broadcast against `weight[at]`."""
    rows = for_outputs(values.view(-1, weight.size(1)), len(weight), at)
    return rows.view(*rows.shape, *[1] * (weight.dim() - 2))


def as_pairs(weight: Tensor) -> Tensor:
    """Reshapes to `[outputs, pairs, 2]`, with each output in `[spatial..., in_channel]` order."""
    rows = weight.movedim(1, -1).flatten(1)
    return (F.pad(rows, (0, 1)) if rows.size(1) % 2 else rows).unflatten(1, (-1, 2))


def from_pairs(pairs: Tensor, like: Tensor) -> Tensor:
    shape = like.movedim(1, -1).shape
    return pairs.flatten(1)[:, : like[0].numel()].reshape(shape).movedim(-1, 1)


def _limit_pairs(pairs: Tensor, most: int = PAIR_LIMIT) -> Tensor:
    """Takes what a pair of rounded weights has over the limit from the two of them alike."""
    total = pairs[..., 0] + pairs[..., 1]  # far faster than a sum over so short a dimension
    excess = total - total.clamp(-most, most)
    if not bool(excess.abs().amax()):
        return pairs
    half = (excess / 2).trunc()
    return pairs - torch.stack([half, excess - half], -1)


def least_scale_for_pairs(pairs: Tensor, most: float = PAIR_MEAN_LIMIT) -> Tensor:
    halves = pairs * 0.5
    return (halves[..., 0] + halves[..., 1]).abs_().amax(1) / most


def _least_scale_for_sums(pairs: Tensor, scale: Tensor, most: float = _ACCUMULATOR_LIMIT) -> Tensor:
    """The scale at which no input can overflow int32. Only layers of over 33,000 inputs feel it."""
    unsure = pairs[0].numel() * 127 * 255 > most
    while unsure:
        rounded = (pairs / scale[:, None, None]).round().flatten(1).double()
        too_large = 255 * (rounded.abs().sum(1) + rounded.sum(1).abs()) / 2 > most
        scale, unsure = torch.where(too_large, scale * 1.05, scale), bool(too_large.any())
    return scale


def least_scale_for_bias(
    bias: Tensor, input_scale: Tensor, most: float = _ACCUMULATOR_LIMIT
) -> Tensor:
    """The weight scale at which the bias still fits its half of int32."""
    return (bias.double().abs() / (input_scale.double() * most)).float()


def round_weight(
    weight: Tensor,
    scale: Tensor,
    limit: int,
    pair_limit: bool,
    per_channel: bool = True,
    least: float = SMALLEST_SCALE,
) -> tuple[Tensor, Tensor]:
    """Rounds to int8 within `-limit..limit`. It raises `scale` only if sums could overflow."""
    pairs = as_pairs(weight.float())
    scale = _least_scale_for_sums(pairs, scale.float().expand(len(weight)).clamp(min=least))
    if not per_channel:
        scale = scale.max().repeat(len(weight))
    rounded = (pairs / scale[:, None, None]).round_().clamp_(-limit, limit)
    if pair_limit:
        rounded = _limit_pairs(rounded)
    # Not contiguous(), which leaves a 1x1 kernel with strides that convs take for channels-last.
    qdata = from_pairs(rounded.to(torch.int8), weight).clone(memory_format=torch.contiguous_format)
    return qdata, scale.contiguous()


def quantize_weight(
    weight: Tensor, scale: Tensor, limit: int, pair_limit: bool, per_channel: bool = True
) -> tuple[Tensor, Tensor]:
    """Does `round_weight`, after it raises `scale` until the pair limit changes no weight."""
    weight = weight.float()
    if pair_limit:
        scale = scale.float().maximum(least_scale_for_pairs(as_pairs(weight)))
    return round_weight(weight, scale, limit, pair_limit, per_channel)


def in_groups(rows: Tensor, group_size: int) -> Tensor:
    return F.pad(rows, (0, -rows.size(1) % group_size)).unflatten(1, (-1, group_size))
