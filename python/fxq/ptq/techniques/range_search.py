"""Range search: clips each weight range as far as that lessens the squared error."""

import torch
from torch import Tensor

from fxq.formats.tuning import WeightQParams, checksum_of, in_chunks
from fxq.ops.weights import for_outputs, in_groups
from fxq.ptq.techniques.layers import Layer
from fxq.ptq.techniques.statistics import Statistics, with_silence_filled

_FRACTIONS, _LOW_BIT_FRACTIONS = (0.97, 0.93, 0.87, 0.8), (0.97, 0.94, 0.91, 0.88, 0.85, 0.8)


def input_scaling(layer: Layer) -> Tensor:
    """What smoothing multiplies each of `[groups, inputs]` by."""
    smoothing, channels = layer.tuning.smoothing, layer.weight.size(1)
    if smoothing is None:
        return torch.ones(layer.groups, layer.inputs, device=layer.weight.device)
    return smoothing.repeat_interleave(layer.inputs // channels).view(layer.groups, -1)


def _best_qparams(layer: Layer, rows: Tensor, importance: Tensor) -> WeightQParams:
    format, size = layer.format, layer.format.group_size

    def error(qparams: WeightQParams) -> Tensor:
        squares = (format.fake_quantize(rows, qparams) - rows).flatten(1).square_().mul_(importance)
        return in_groups(squares, size).sum(2) if size else squares.sum(1)

    best = plain = format.choose_qparams(rows, layer.where)
    least = error(best)
    for fraction in _LOW_BIT_FRACTIONS if format.bits < 8 else _FRACTIONS:
        narrow = format.narrowed(rows, plain, fraction)
        wins, zero_point = (errors := error(narrow)) < least, narrow.zero_point
        if zero_point is not None and best.zero_point is not None:
            zero_point = zero_point.where(wins, best.zero_point)
        best = WeightQParams(narrow.scale.where(wins, best.scale), zero_point, best.limit)
        least = least.minimum(errors)
    return best


def fix_qparams(layer: Layer, importance: Tensor | None = None) -> WeightQParams:
    """Chooses the layer's qparams. Without the importance of each input, they cover the weight."""
    weight, limits = layer.weight, []

    def of(at: slice) -> list[Tensor]:
        rows = layer.tuning.smoothed(weight, at)
        if importance is None:
            chosen = layer.format.choose_qparams(rows, layer.where)
        else:
            chosen = _best_qparams(layer, rows, for_outputs(importance, len(weight), at))
        limits.append(chosen.limit)
        return [part for part in (chosen.scale, chosen.zero_point) if part is not None]

    scale, *zero_point = in_chunks(weight, of)
    layer.tuning.qparams = WeightQParams(scale, zero_point[0] if zero_point else None, limits[0])
    layer.tuning.checksum = checksum_of(weight)
    return layer.tuning.qparams


def search_ranges(layer: Layer, statistics: Statistics) -> None:
    """A weight's error counts by the mean square of its input, or by what GPTQ leaves of that."""
    squares = statistics.mean_square if statistics.pivots is None else statistics.pivots
    squares = with_silence_filled(squares) * input_scaling(layer).square()
    importance = squares / squares.mean(1, keepdim=True).clamp(min=1e-30) + 16 / statistics.distinct
    fix_qparams(layer, importance)
