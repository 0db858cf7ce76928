"""Narrows each weight range until clipping the largest weights costs more than it gains."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fxq.accuracy.layers import Layer
from fxq.accuracy.statistics import Statistics, with_silence_filled
from fxq.ops import nibbles
from fxq.ops.weights import for_outputs
from fxq.passes.tuning import Steps
from fxq.passes.weights import checksum_of, in_chunks

_FRACTIONS = {8: (0.97, 0.93, 0.87, 0.8), 4: (0.95, 0.9, 0.85)}


def input_scaling(layer: Layer) -> Tensor:
    """What smoothing multiplies each of `[groups, inputs]` by."""
    smoothing, channels = layer.tuning.smoothing, layer.weight.size(1)
    if smoothing is None:
        return torch.ones(layer.groups, layer.inputs)
    return smoothing.repeat_interleave(layer.inputs // channels).view(layer.groups, -1)


def _narrower(layer: Layer, rows: Tensor, plain: Steps) -> Iterator[Steps]:
    for fraction in _FRACTIONS[layer.plan.bits]:
        if size := layer.plan.group_size:
            yield Steps(*nibbles.group_steps(nibbles.in_groups(rows, size), fraction))
        else:
            yield Steps(plain.scale * fraction, None, plain.limit)


def _best_steps(layer: Layer, rows: Tensor, importance: Tensor) -> Steps:
    def error(steps: Steps) -> Tensor:
        squares = (layer.rounded(rows, steps) - rows).flatten(1).square_().mul_(importance)
        size = layer.plan.group_size
        return nibbles.in_groups(squares, size).sum(2) if size else squares.sum(1)

    best = layer.plain_steps(rows)
    least = error(best)
    for steps in _narrower(layer, rows, best):
        wins = (errors := error(steps)) < least
        zero_point = steps.zero_point
        if zero_point is not None and best.zero_point is not None:
            zero_point = zero_point.where(wins, best.zero_point)
        best = Steps(steps.scale.where(wins, best.scale), zero_point, best.limit)
        least = least.minimum(errors)
    return best


def choose_steps(layer: Layer, importance: Tensor | None = None) -> Steps:
    """Gives the layer its steps. Without the importance of each input, they are the plain ones."""
    weight, limits = layer.weight.cpu(), []

    def of(at: slice) -> list[Tensor]:
        rows = layer.tuning.smoothed(weight, at)
        if importance is None:
            steps = layer.plain_steps(rows)
        else:
            steps = _best_steps(layer, rows, for_outputs(importance, len(weight), at))
        limits.append(steps.limit)
        return [steps.scale] if steps.zero_point is None else [steps.scale, steps.zero_point]

    scale, *zero_point = in_chunks(weight, of)
    layer.tuning.steps = Steps(scale, zero_point[0] if zero_point else None, limits[0])
    layer.tuning.checksum = checksum_of(weight)
    return layer.tuning.steps


def search_ranges(layer: Layer, statistics: Statistics) -> None:
    """A weight's error counts by the mean square of its input."""
    squares = with_silence_filled(statistics.mean_square) * input_scaling(layer).square()
    importance = squares / squares.mean(1, keepdim=True).clamp(min=1e-30) + 16 / statistics.distinct
    choose_steps(layer, importance)
