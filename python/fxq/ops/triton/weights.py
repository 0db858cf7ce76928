"""Launches the kernels that round weights."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fxq.ops.neutral.weights import Held, WeightRule, each_weight
from fxq.ops.triton import launch
from fxq.ops.triton import weight_kernels as kernels
from fxq.ops.weights import PAIR_MEAN_LIMIT

_BLOCK = 512
_GPTQ_OUTPUTS = 32  # of one program
_replayed: list[Tensor] = []  # the tables that CUDA graphs copy from on each replay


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
    rows, size = len(weight), weight.numel() // len(weight)
    in_pair_order = weight.movedim(1, -1).is_contiguous()
    weight, inputs = (weight, size) if in_pair_order else (weight.contiguous(), weight.size(1))
    qparams, folded = rounding.new_empty((rows, 4)), rounding.new_empty(rows)
    given = (weight, gain, scale, ratio, int(per_channel), rounding)
    limits = (float(limit), PAIR_MEAN_LIMIT if pair_limit else None, least_scale)
    rest = (qparams, folded, size, inputs, *limits, _BLOCK)
    launch.launch(kernels.weight_qparams, (rows,), *given, None, *rest)
    if not per_channel:
        launch.launch(kernels.weight_qparams, (rows,), *given, folded.amax(), *rest)
    return qparams, folded


def round_in_turn(targets: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    blocks, inputs, outputs = targets.shape
    given = [tensor.contiguous() for tensor in (targets, *others)]
    steps, errors = torch.empty_like(given[0]), torch.empty_like(given[0])
    programs = (blocks * -(-outputs // _GPTQ_OUTPUTS),)
    sizes = (inputs, outputs, launch.power_of_two(inputs), _GPTQ_OUTPUTS)
    launch.launch(kernels.round_in_turn, programs, *given, steps, errors, *sizes)
    return steps, errors


@functools.cache
def _layout(
    shape: torch.Size, strides: tuple[int, ...], rule: WeightRule
) -> tuple[int, ...] | None:
    """The sizes and strides of `[sets, outputs, inputs, taps]`, if one stride reaches every tap."""
    sets = rule.by_output(torch.empty_strided(shape, strides, device="meta"))
    try:
        sets = sets.view(*sets.shape[:3], -1)
    except RuntimeError:
        return None
    return *sets.shape, *sets.stride()


def _column(x: Tensor, y: Tensor, switch: Tensor, held: Held, rule: WeightRule) -> list[int]:
    """Begins with its number of outputs."""
    sets, outputs, inputs, *rest = _layout(x.shape, x.stride(), rule) or ()
    rows, smoothings = sets * outputs, 1
    launch.check_floats("a switch", switch, 1)
    for name, part in (("scale", held.scale), ("zero_point", held.zero_point)):
        launch.check_floats(name, part, rows * -(-inputs // (rule.group_size or inputs)))
    if held.smoothing is not None:
        smoothings = max(1, held.smoothing.numel() // inputs)
        launch.check_floats("smoothing", held.smoothing, smoothings * inputs)
    addresses = (0 if t is None else t.data_ptr() for t in (x, y, switch, *held))
    how = (-(-rows // smoothings), rule.limit, rule.pair_limit, rule.symmetric)
    return [rows, *addresses, outputs, inputs, *rest, *how]


def _round_alike(columns: list[list[int]], like: Tensor, group_size: int) -> None:
    rows = 0
    for column in columns:
        column[0], rows = rows, rows + column[0]
    table = torch.tensor(list(zip(*columns, strict=True)), dtype=torch.int64, device="cpu")
    if like.is_cuda:
        table = table.pin_memory()  # so that the host does not wait for the copy
        _replayed.extend([table] if torch.cuda.is_current_stream_capturing() else [])
    given = (table.to(like.device, non_blocking=True), len(columns), like)
    most = max(64, launch.power_of_two(len(columns)))
    if group_size:
        padded = launch.power_of_two(group_size)
        tile = (max(1, 2 * _BLOCK // padded), padded)
        launch.launch(kernels.round_groups, (rows,), *given, most, group_size, *tile)
    else:
        launch.launch(kernels.round_rows, (rows,), *given, PAIR_MEAN_LIMIT, most, _BLOCK)


def round_weights(
    weights: Sequence[Tensor],
    switches: Sequence[Tensor],
    held: Sequence[Tensor | None],
    rules: Sequence[int],
) -> list[Tensor]:
    """It takes one launch for each dtype and group size."""
    columns = defaultdict[tuple[torch.dtype, int], list[list[int]]](list)
    pairs = []  # which also keeps copies alive until the launch
    for weight, switch, own, rule in each_weight(weights, switches, held, rules):
        if weight.dim() < 2 + rule.is_stack or not weight.numel():
            raise ValueError(f"fxq::round_weights: a weight cannot have shape {list(weight.shape)}")
        x = launch.dense(weight)
        x = x if _layout(x.shape, x.stride(), rule) else x.contiguous()
        pairs.append((x, y := torch.empty_like(x)))
        columns[x.dtype, rule.group_size].append(_column(x, y, switch, own, rule))
    likes = {x.dtype: x for x, _ in pairs}
    for (dtype, group_size), alike in columns.items():
        _round_alike(alike, likes[dtype], group_size)
    return [
        y if x is weight else torch.empty_like(weight).copy_(y)
        for weight, (x, y) in zip(weights, pairs, strict=True)
    ]
