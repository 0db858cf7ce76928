"""A histogram's update. csrc/kernels/histogram.h describes the bins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fxq.ops.neutral import ranges

_CHUNK = 1 << 22  # indexes and weights take four times the room of the data


class Bins(NamedTuple):
    """A histogram's bins: x falls in number `trunc(x * inverse_width) - first`."""

    inverse_width: Tensor
    first: Tensor


def _bins_for(low: Tensor, high: Tensor, count: int) -> Bins:
    low, high = low.clamp(max=0), high.clamp(min=0)
    # Each power of two from 2^-127 to 2^126. Products are exact on any device, unlike pow.
    halves, doubles = (low.new_full((n,), by).cumprod(0) for n, by in ((127, 0.5), (126, 2.0)))
    inverses = torch.cat([halves, low.new_ones(1), doubles])
    fits = (high * inverses).trunc() - (low * inverses).trunc() < count
    inverse = inverses.where(fits, 0).amax()
    return Bins(inverse, (low * inverse).trunc())


def bin_edges(low: Tensor, high: Tensor, count: int) -> Tensor:
    """The bin around zero is twice as wide as the others."""
    bins = _bins_for(low, high, count)
    numbers = torch.arange(count + 1) + bins.first
    return numbers.where(numbers > 0, numbers - 1) / bins.inverse_width


def _moved(counts: Tensor, old: Bins, new: Bins) -> Tensor:
    numbers = torch.arange(len(counts), dtype=torch.float32, device=counts.device) + old.first
    moved = (numbers * (new.inverse_width / old.inverse_width)).trunc() - new.first
    return torch.zeros_like(counts).index_add_(0, moved.clamp(0, len(counts) - 1).long(), counts)


def rebinned(counts: Tensor, own: tuple[Tensor, Tensor], wider: tuple[Tensor, Tensor]) -> Tensor:
    """The counts that the same data has in a histogram of a wider range."""
    return _moved(counts, _bins_for(*own, len(counts)), _bins_for(*wider, len(counts)))


def _add_values(x: Tensor, bins: Bins, counts: Tensor) -> None:
    values = x.reshape(-1)
    for start in range(0, len(values), _CHUNK):
        part = values[start : start + _CHUNK].float()
        usable = part.isfinite()
        index = ((part * bins.inverse_width).trunc() - bins.first).where(usable, 0)
        counts.index_add_(0, index.long(), usable.long())


def observe_histogram(
    x: Tensor,
    min_val: Tensor,
    max_val: Tensor,
    counts: Tensor,
    skipped: Tensor,
    measure: Callable[[Tensor, None], ranges.Batch] = ranges.measure,
    add_values: Callable[[Tensor, Bins, Tensor], None] = _add_values,
) -> None:
    """The last two arguments read the data, and are all that a faster version needs to replace."""
    if not x.numel():
        return
    before = (min_val.clone(), max_val.clone())
    ranges.take_in(measure(x, None), (min_val, max_val, None, skipped), None, None)
    bins = _bins_for(min_val, max_val, len(counts))
    counts.copy_(_moved(counts, _bins_for(*before, len(counts)), bins))
    add_values(x, bins, counts)


def search_range(min_val: Tensor, max_val: Tensor, counts: Tensor, *options: object) -> Tensor:
    """The search reads bins and not data, so it runs on the CPU."""
    state = (tensor.cpu() for tensor in (min_val, max_val, counts))
    return torch.ops.fxq.search_range(*state, *options).to(counts.device)
