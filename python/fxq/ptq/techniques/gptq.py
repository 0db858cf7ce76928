"""GPTQ: quantizes a weight column by column, and corrects the remaining columns by the Hessian.

It is from Frantar et al. (2023). With the inputs' Hessian factored as `R D R'`, for a unit
upper triangular `R`, the best value for weight `i` is `w[i] + sum(R[j, i] * error[j] for j < i)`.
"""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from fxq.formats.tuning import in_chunks
from fxq.ops.neutral.gptq import TILE
from fxq.ops.weights import per_input
from fxq.ptq.techniques.layers import Layer
from fxq.ptq.techniques.range_search import fix_qparams, input_scaling
from fxq.ptq.techniques.statistics import Statistics, blocks_for, in_blocks, with_silence_filled

# Errors move only within a block of this many inputs. Time and memory grow with it.
WIDTH, LOW_BIT_WIDTH = 576, 4096
_CHUNK = 1 << 21
# An embedding reads the same integers, and feels the error of every input alike.
_TIED_DAMPING = (2.0, 0.5)  # at 8 bits, and at 4


class Factorization(NamedTuple):
    """Of each block of a Hessian. It holds whatever the smoothing, and so layers can share it."""

    order: Tensor  # of the inputs, largest first
    feedback: Tensor  # `R'`, for that order
    pivots: Tensor  # `D`, as `[groups, inputs]`: what is left of each squared error in the end


def _feedback(hessian: Tensor, floor: Tensor, rows: int, scaling: Tensor) -> Factorization:
    """`scaling` counts only toward the order."""
    squares = hessian.diagonal(dim1=1, dim2=2)
    # A small sample shows correlations that are not there.
    squares.mul_(1.01 + 0.1 * hessian.size(1) / rows).add_(floor)
    rising = (squares.sqrt() * scaling).sort(dim=1, stable=True).indices
    sizes = squares.sqrt().gather(1, rising)
    hessian = hessian.gather(1, rising.unsqueeze(2).expand_as(hessian))
    hessian = hessian.gather(2, rising.unsqueeze(1).expand_as(hessian))
    # As correlations, with that damping, they are well enough conditioned for float32.
    hessian, failed = torch.linalg.cholesky_ex(
        hessian.div_(sizes.unsqueeze(1)).div_(sizes.unsqueeze(2))
    )
    roots = hessian.mul_(sizes.unsqueeze(2)).diagonal(dim1=1, dim2=2).clone()
    hessian.div_(roots.unsqueeze(1))
    hessian.masked_fill_(failed.view(-1, 1, 1) != 0, 0)  # which leaves plain rounding
    pivots = roots.where(failed.unsqueeze(1) == 0, sizes).square().gather(1, rising.argsort(1))
    return Factorization(rising.flip(1), hessian.flip(1, 2).mT, pivots)


def factored(layers: list[Layer], statistics: Statistics) -> Factorization | None:
    """For layers that have one input. None if the sample is too small for it."""
    layer, most = layers[0], statistics.needs.hessian_width
    if not most or statistics.distinct < blocks_for(layer.inputs, most)[1] / 2:
        return None
    scaling = torch.stack([input_scaling(each) for each in layers]).mean(0)
    scaling, hessian = (
        in_blocks(scaling.unsqueeze(1), most, fill=1)[:, 0],
        statistics.take_hessian(),
    )
    squares = hessian.diagonal(dim1=1, dim2=2)
    squares.copy_(with_silence_filled(squares))
    # An input that was quiet in the sample must not become a place to dump errors.
    typical = squares.median(1, keepdim=True).values.maximum(squares.mean(1, keepdim=True) * 1e-3)
    share = 0.02 + 16 / statistics.distinct + _TIED_DAMPING[layer.is_low_bit] * layer.is_tied
    floor = (typical * share).clamp(min=1e-30)
    order, pivots = torch.empty_like(scaling, dtype=torch.int64), torch.empty_like(scaling)
    together = max(1, _CHUNK // hessian[0].numel())
    for start in range(0, len(hessian), together):
        at = slice(start, start + together)
        order[at], hessian[at], pivots[at] = _feedback(
            hessian[at], floor[at], statistics.distinct, scaling[at]
        )
    return Factorization(order, hessian, pivots.reshape(layer.groups, -1)[:, : layer.inputs])


def _round_in_turn(
    weight: Tensor, step: Tensor, low: Tensor, high: Tensor, feedback: Tensor
) -> Tensor:
    """Rounds `[blocks, inputs, outputs]` a tile of inputs at a time. It returns steps from zero."""
    errors, steps = torch.empty_like(weight), torch.empty_like(weight)
    for start in range(0, weight.size(1), TILE):
        at = slice(start, start + TILE)
        targets = weight[:, at].baddbmm(feedback[:, at, :start], errors[:, :start])
        tile = (*(part[:, at] for part in (weight, step, low, high)), feedback[:, at, at])
        steps[:, at], errors[:, at] = torch.ops.fxq.round_in_turn(targets, *tile)
    return steps


def _reordered(blocks: Tensor, order: Tensor) -> Tensor:
    """Permutes each block's rows, several times faster than indexing would."""
    rows = order + order.size(1) * torch.arange(len(order), device=order.device).unsqueeze(1)
    return blocks.contiguous().flatten(0, 1).index_select(0, rows.flatten()).view(blocks.shape)


def compensate(layer: Layer, most: int, factorization: Factorization) -> None:
    """It works on the weight as it is, with each input's step multiplied by its smoothing."""
    tuning, weight, (order, feedback, _) = layer.tuning, layer.weight, factorization
    format, qparams = layer.format, tuning.qparams or fix_qparams(layer)

    def in_order(values: Tensor, fill: float) -> Tensor:
        blocks = in_blocks(values.flatten(1).unflatten(0, (layer.groups, -1)), most, fill).mT
        return _reordered(blocks, order)

    def round_rows(at: slice) -> list[Tensor]:
        rows = tuning.smoothed(weight, at)
        step, *ends = format.bounds(rows, qparams.of_outputs(at))
        if tuning.smoothing is not None:
            step = step * per_input(tuning.smoothing, weight, at)
        values, step, low, high = map(in_order, (weight[at].float(), step, *ends), (0, 1, 0, 0))
        is_pruned = values == 0
        low, high = low.masked_fill_(is_pruned, 0), high.masked_fill_(is_pruned, 0)
        ordered = _round_in_turn(values, step, low, high, feedback)
        by_group = _reordered(ordered, order.argsort(1)).view(layer.groups, -1, ordered.size(2))
        qdata = by_group[:, : layer.inputs].mT.reshape(rows.shape)
        return [format.pack(qdata, qparams.of_outputs(at))]

    size = _CHUNK if layer.groups == 1 else sys.maxsize
    (tuning.qdata,) = in_chunks(weight, round_rows, format.panel, size)
