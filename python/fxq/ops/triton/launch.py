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

_BLOCK = 2048
_MOST_PARTS = 1024  # of a reduction: enough programs to fill a GPU, and one block to add them up
_HISTOGRAM_COPIES = 32


def launch(kernel: Any, programs: tuple[int, ...], *arguments: object, **named: object) -> None:
    # A fused multiply-add rounds once where the definitions round twice.
    if all(programs):
        kernel[programs](*arguments, **named, enable_fp_fusion=False)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def dense(x: Tensor) -> Tensor:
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

    @property
    def programs(self) -> tuple[int, int]:
        return self.count, min(_blocks(self.size), max(1, _MOST_PARTS // max(1, self.count)))


def _measured(x: Tensor, axis: int | None) -> Tensor:
    """Returns partial ranges, as `[channel, part, (low, high, skipped)]`."""
    channels = _Channels.of(x, axis)
    parts = x.new_empty((*channels.programs, 3), dtype=torch.float32)
    layout = (channels.size, channels.run, channels.count > 1)
    launch(kernels.measure, channels.programs, x, parts, *layout, _BLOCK)
    return parts


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def check_floats(name: str, tensor: Tensor | None, count: int) -> None:
    """A kernel would read past the end of too small a tensor."""
    fits = tensor is None or (tensor.dtype == torch.float32 and tensor.numel() == count)
    if tensor is not None and not (fits and tensor.is_contiguous()):
        raise ValueError(
            f"fxq: {name} must be contiguous float32 with {count} elements, but is {tensor.dtype} "
            f"of shape {tuple(tensor.shape)}."
        )


def _observe(
    x: Tensor | None,
    residual: Tensor | None,
    axis: int | None,
    state: tuple[Tensor, Tensor, Tensor | None, Tensor],
    rule: tuple[object, ...],
    qparams: tuple[object, ...] = (None,) * 7,
) -> None:
    channels = _Channels(state[0].numel(), 1, 1) if x is None else _Channels.of(x, axis)
    for name, part in zip(("min", "max", "seen"), state, strict=False):
        check_floats(name, part, channels.count)
    count, part_count = programs = channels.programs
    parts = None if x is None else x.new_empty((*programs, 3), dtype=torch.float32)
    tile = (power_of_two(count), power_of_two(_MOST_PARTS // count)) if part_count > 1 else (1, 1)
    given = (x, residual, parts, channels.size, channels.run)
    launch(kernels.observe, programs, *given, *state, *rule, *qparams, count > 1, *tile, _BLOCK)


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
        rule = (enabled, averaging, *BOUNDS["none"])
        _observe(dense(x), None, axis, (min_val, max_val, seen, skipped), rule)


def _measure(x: Tensor, axis: None) -> Batch:
    low, high, skipped = _measured(x, axis).unbind(2)
    return Batch(low.amin(1), high.amax(1), skipped.long().sum())


def _add_values(x: Tensor, bins: histogram.Bins, counts: Tensor) -> None:
    copies = counts.new_zeros((_HISTOGRAM_COPIES, len(counts)))
    arguments = (x, x.numel(), *bins, copies, *copies.shape, _BLOCK)
    launch(kernels.count_values, (_blocks(x.numel()),), *arguments)
    counts += copies.sum(0)


def observe_histogram(
    x: Tensor, min_val: Tensor, max_val: Tensor, counts: Tensor, skipped: Tensor
) -> None:
    histogram.observe_histogram(dense(x), min_val, max_val, counts, skipped, _measure, _add_values)


def fake_quantize(
    x: Tensor,
    qparams: Tensor,
    ratio: Tensor | None,
    axis: int | None,
    activation: str,
    masked: bool,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, masked = dense(x), masked and ratio is None
    y, channels = torch.empty_like(x), _Channels.of(x, axis)
    check_floats("grid", qparams, 4 * channels.count)
    mask = x.new_empty(-(-x.numel() // 8) if masked else 0, dtype=torch.uint8)
    tensors = (x, residual, y, mask if masked else None, qparams)
    layout = (x.numel(), channels.count, channels.run)
    options = (*BOUNDS[activation], channels.count > 1, _BLOCK)
    launch(kernels.fake_quantize, (_blocks(x.numel()),), *tensors, *layout, *options)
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
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, qparams = dense(x), min_val.new_empty((min_val.numel(), 4))
    observes = observing is not None and x.numel() and not is_in_backward()
    if residual is not None and residual.stride() != x.stride():
        residual = torch.empty_like(x).copy_(residual)
    state, rule = (min_val, max_val, seen, skipped), (observing, averaging, *BOUNDS[activation])
    limits = (float(quant_min), float(quant_max), least_scale, int(symmetric))
    _observe(
        x if observes else None, residual, axis, state, rule, (qparams, rounding, ratio, *limits)
    )
    return *fake_quantize(x, qparams, ratio, axis, activation, True, residual), qparams


def round_per_token(
    x: Tensor, smoothing: Tensor | None, rounding: Tensor, quant_max: int
) -> Tensor:
    y, size = x.new_empty(x.shape), x.size(-1)
    check_floats("smoothing", smoothing, size)
    arguments = (x.contiguous(), y, smoothing, rounding, size, float(quant_max), _BLOCK // 2)
    launch(kernels.round_per_token, (x.numel() // max(1, size),), *arguments)
    return y


def masked_gradient(dy: Tensor, mask: Tensor, order: Sequence[int]) -> Tensor:
    if mask.numel() != -(-dy.numel() // 8):
        raise ValueError(f"fxq: a mask of {mask.numel()} bytes does not fit {tuple(dy.shape)}.")
    dx = empty_in_order(dy, order)
    arguments = (_in_order_of(dx, dy), mask, dx, dx.numel(), _BLOCK)
    launch(kernels.masked_gradient, (_blocks(dx.numel()),), *arguments)
    return dx


def learned_gradient(
    dy: Tensor, x: Tensor, qparams: Tensor, axis: int | None, activation: str
) -> tuple[Tensor, Tensor]:
    x = dense(x)
    dx, channels = torch.empty_like(x), _Channels.of(x, axis)
    sums = qparams.new_empty(channels.programs)
    tensors = (_in_order_of(dx, dy), x, dx, qparams, sums)
    options = (channels.size, channels.run, *BOUNDS[activation], channels.count > 1, _BLOCK)
    launch(kernels.learned_gradient, channels.programs, *tensors, *options)
    return dx, sums.sum(1)
