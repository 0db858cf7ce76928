"""How training rounds weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxq.ops.neutral.ranges import LARGEST, as_qparams, divide
from fxq.ops.neutral.rounding import fake_quantize
from fxq.ops.weights import PAIR_MEAN_LIMIT, SMALLEST_SCALE, as_pairs, in_groups, per_input


class WeightRule(NamedTuple):
    """A format whose scales follow from each output's own weights, and how a weight is stored."""

    limit: int = 127  # int8 values lie within -limit..limit
    pair_limit: int = False
    group_size: int = 0  # with one, the weights have 4 bits
    symmetric: int = False  # of groups
    is_stack: int = False  # of matrices
    transposed_groups: int = 0  # nonzero if the inputs come first

    def by_output(self, weight: Tensor) -> Tensor:
        """A view as `[sets, outputs of each, inputs, taps...]`."""
        groups = self.transposed_groups
        sets = weight if self.is_stack else weight.unflatten(0, (groups or 1, -1))
        return sets.transpose(1, 2) if groups else sets


class Held(NamedTuple):
    """What post-training quantization has chosen for a weight. All are float32."""

    scale: Tensor | None  # of each output or group, in place of the one that covers it
    zero_point: Tensor | None  # of each group
    smoothing: Tensor | None  # of each input, in one set or in one for each group or expert


def each_weight(
    weights: Sequence[Tensor],
    switches: Sequence[Tensor],
    held: Sequence[Tensor | None],
    rules: Sequence[int],
) -> Iterator[tuple[Tensor, Tensor, Held, WeightRule]]:
    """The arguments of `round_weights`, which an op can only take as flat lists."""
    all_held = map(Held, *[iter(held)] * len(Held._fields))
    all_rules = map(WeightRule, *[iter(rules)] * len(WeightRule._fields))
    return zip(weights, switches, all_held, all_rules, strict=True)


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


def _rounded_in_groups(rows: Tensor, held: Held, rule: WeightRule) -> Tensor:
    groups = in_groups(rows, rule.group_size)
    if held.scale is None or held.zero_point is None:
        finite = groups.nan_to_num(0, 0, 0)
        below, above = (sided.amax(2, keepdim=True).clamp(min=0) for sided in (-finite, finite))
        step = divide(above, 15) + divide(below, 15)
        step = below.maximum(above) * (1 / 7.5) if rule.symmetric else step
        scale = step.clamp(min=SMALLEST_SCALE).bfloat16().float()
        zero = torch.full_like(scale, 8) if rule.symmetric else (below / scale).round().clamp(0, 15)
    else:
        scale, zero = (part.view(*groups.shape[:2], 1) for part in (held.scale, held.zero_point))
    return ((groups / scale).round().clamp(-zero, 15 - zero) * scale).flatten(1)[:, : rows.size(1)]


def _rounded(weight: Tensor, switch: Tensor, held: Held, rule: WeightRule) -> Tensor:
    sets = rule.by_output(weight).float()
    rows = sets.flatten(0, 1)
    factors = 1 if held.smoothing is None else per_input(held.smoothing, rows, slice(None))
    if rule.group_size:
        y = _rounded_in_groups(rows / factors, held, rule)
    else:
        how = (rule.limit, bool(rule.pair_limit), True, SMALLEST_SCALE)
        scale = None if held.scale is None else held.scale.flatten()
        qparams, _ = weight_qparams(rows / factors, None, scale, None, switch, *how)
        y, _ = fake_quantize(rows / factors, qparams, None, 0, "none", False)
    result = torch.empty_like(weight)
    rule.by_output(result).copy_((y * factors).reshape(sets.shape))
    return torch.empty_like(weight).copy_(result.where(switch.reshape(()) != 0, weight))


def round_weights(
    weights: Sequence[Tensor],
    switches: Sequence[Tensor],
    held: Sequence[Tensor | None],
    rules: Sequence[int],
) -> list[Tensor]:
    """Quantizes and dequantizes each weight whose switch is on. The whole gradient passes.

    For each weight, `held` has the fields of a `Held`, and `rules` those of a `WeightRule`.
    """
    return [_rounded(*each) for each in each_weight(weights, switches, held, rules)]
