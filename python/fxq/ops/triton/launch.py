"""Allocates results and launches the kernels. Nothing here reads a value on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fxq._torch import is_in_backward
from fxq.ops.neutral import histogram
from fxq.ops.neutral.ranges import BOUNDS, Batch
from fxq.ops.neutral.rounding import empty_in_order
from fxq.ops.triton import kernels
from fxq.ops.weights import PAIR_MEAN_LIMIT

_BLOCK = 2048
_MOST_PARTS = 1024  # of a reduction: enough programs to fill a GPU, and one block to add them up
_HISTOGRAM_COPIES = 32
_GPTQ_OUTPUTS = 32  # of one program


def _launch(kernel: Any, programs: tuple[int, ...], *arguments: object, **named: object) -> None:
    # A fused multiply-add rounds once where the definitions round twice.
    if all(programs):
        kernel[programs](*arguments, **named, enable_fp_fusion=False)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(x) else x.clone()


def _in_order_of(dx: Tensor, dy: Tensor) -> Tensor:
    """Returns `dy` if it has the memory order of `dx`, and otherwise a copy of it in `dx`."""
    return dy if dy.stride() == dx.stride() else dx.copy_(dy)


@dataclass(frozen=True)
class _Channels:
    count: int
    size: int  # elements in each
    run: int  # adjacent elements of one channel

    @classmethod
    def of(cls, x: Tensor, axis: int | None) -> Self:
        if axis is None or x.size(axis) == 1:
            return cls(1, x.numel(), 1)
        return cls(x.size(axis), x.numel() // max(1, x.size(axis)), x.stride(axis))

    def check(self, qparams: Tensor) -> None:
        """Checks the size of qparams, which may come from the user's own observer."""
        if qparams.numel() != 4 * self.count:
            raise ValueError(f"fxq: {self.count} channels cannot have {len(qparams)} scales.")

    @property
    def programs(self) -> tuple[int, int]:
        return self.count, min(_blocks(self.size), max(1, _MOST_PARTS // max(1, self.count)))


def _measured(x: Tensor, axis: int | None) -> Tensor:
    """Returns partial ranges, as `[channel, part, (low, high, skipped)]`."""
    channels = _Channels.of(x, axis)
    parts = x.new_empty((*channels.programs, 3), dtype=torch.float32)
    layout = (channels.size, channels.run, channels.count > 1)
    _launch(kernels.measure, channels.programs, x, parts, *layout, _BLOCK)
    return parts


def _update(
    parts: Tensor | None,
    state: tuple[Tensor, Tensor, Tensor | None, Tensor],
    observing: Tensor | None,
    averaging: float | None,
    activation: str = "none",
    qparams: tuple[object, ...] = (None,) * 7,
) -> None:
    found = (None, None) if parts is None else (parts, parts.size(1))
    rule = (observing, averaging, *BOUNDS[activation])
    _launch(kernels.update, (state[0].numel(),), *found, *state, *rule, *qparams, _MOST_PARTS)


def observe_min_max(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    skipped: Tensor,
    axis: int | None,
    averaging: float | None,
    seen: Tensor | None,
    enabled: Tensor | None,
) -> None:
    if x.numel() and (enabled is None or not is_in_backward()):
        _update(_measured(_dense(x), axis), (min_val, max_val, seen, skipped), enabled, averaging)


def _measure(x: Tensor, axis: None) -> Batch:
    low, high, skipped = _measured(x, axis).unbind(2)
    return Batch(low.amin(1), high.amax(1), skipped.long().sum())


def _add_values(x: Tensor, bins: histogram.Bins, counts: Tensor) -> None:
    copies = counts.new_zeros((_HISTOGRAM_COPIES, len(counts)))
    arguments = (x, x.numel(), *bins, copies, *copies.shape, _BLOCK)
    _launch(kernels.count_values, (_blocks(x.numel()),), *arguments)
    counts += copies.sum(0)


def observe_histogram(
    x: Tensor, min_val: Tensor, max_val: Tensor, counts: Tensor, skipped: Tensor
) -> None:
    histogram.observe_histogram(_dense(x), min_val, max_val, counts, skipped, _measure, _add_values)


def fake_quantize(
    x: Tensor,
    qparams: Tensor,
    ratio: Tensor | None,
    axis: int | None,
    activation: str,
    masked: bool,
) -> tuple[Tensor, Tensor]:
    x, masked = _dense(x), masked and ratio is None
    y, channels = torch.empty_like(x), _Channels.of(x, axis)
    channels.check(qparams)
    mask = x.new_empty(-(-x.numel() // 8) if masked else 0, dtype=torch.uint8)
    tensors = (x, y, mask if masked else None, qparams)
    layout = (x.numel(), channels.count, channels.run)
    options = (*BOUNDS[activation], channels.count > 1, _BLOCK)
    _launch(kernels.fake_quantize, (_blocks(x.numel()),), *tensors, *layout, *options)
    return y, mask


def observe_fake_quantize(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    seen: Tensor,
    skipped: Tensor,
    observing: Tensor | None,
    rounding: Tensor,
    ratio: Tensor | None,
    axis: int | None,
    averaging: float | None,
    quant_min: int,
    quant_max: int,
    symmetric: bool,
    least_scale: float,
    activation: str,
) -> tuple[Tensor, Tensor, Tensor]:
    x, qparams = _dense(x), min_val.new_empty((min_val.numel(), 4))
    observes = observing is not None and x.numel() and not is_in_backward()
    parts = _measured(x, axis) if observes else None
    rule = (qparams, rounding, ratio, float(quant_min), float(quant_max), least_scale, symmetric)
    _update(parts, (min_val, max_val, seen, skipped), observing, averaging, activation, rule)
    return *fake_quantize(x, qparams, ratio, axis, activation, True), qparams


def masked_gradient(dy: Tensor, mask: Tensor, order: Sequence[int]) -> Tensor:
    dx = empty_in_order(dy, order)
    arguments = (_in_order_of(dx, dy), mask, dx, dx.numel(), _BLOCK)
    _launch(kernels.masked_gradient, (_blocks(dx.numel()),), *arguments)
    return dx


def learned_gradient(
    dy: Tensor, x: Tensor, qparams: Tensor, axis: int | None, activation: str
) -> tuple[Tensor, Tensor]:
    x = _dense(x)
    dx, channels = torch.empty_like(x), _Channels.of(x, axis)
    sums = qparams.new_empty(channels.programs)
    tensors = (_in_order_of(dx, dy), x, dx, qparams, sums)
    options = (channels.size, channels.run, *BOUNDS[activation], channels.count > 1, _BLOCK)
    _launch(kernels.learned_gradient, channels.programs, *tensors, *options)
    return dx, sums.sum(1)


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
    rest = (qparams, folded, size, inputs, *limits, _BLOCK // 4)
    _launch(kernels.weight_qparams, (rows,), *given, None, *rest)
    if not per_channel:
        _launch(kernels.weight_qparams, (rows,), *given, folded.amax(), *rest)
    return qparams, folded


def round_in_turn(targets: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    blocks, inputs, outputs = targets.shape
    given = [tensor.contiguous() for tensor in (targets, *others)]
    steps, errors = torch.empty_like(given[0]), torch.empty_like(given[0])
    programs = (blocks * -(-outputs // _GPTQ_OUTPUTS),)
    sizes = (inputs, outputs, 1 << (inputs - 1).bit_length(), _GPTQ_OUTPUTS)
    _launch(kernels.round_in_turn, programs, *given, steps, errors, *sizes)
    return steps, errors
