"""What convert needs to know of a value besides its range: how large its channels and items are."""

import math

import torch
from torch import Tensor

_MOST_VALUES = 1 << 18  # of one call, or else one item
_LEAST_ROWS = 16


class Peaks:
    """The peaks of a value's channels along `axis`, and of its items if it comes from float."""

    def __init__(self, axis: int | None, is_entry: bool) -> None:
        self.axis, self.is_entry, self.calls, self.rows = axis, is_entry, 0, 0
        self.faintest: Tensor | None = None  # the least peak of an item that was not all zeros
        self.peaks: Tensor | None = None

    def note(self, x: Tensor) -> None:
        if torch.compiler.is_compiling() or not x.numel():
            return
        if self.is_entry:
            items = torch.atleast_2d(x.detach())
            others = list(range(1, items.dim()))
            peaks = items.amax(others).maximum(-items.amin(others)).float()
            self.note_faintest(peaks.where(peaks > 0, math.inf).min())
        if self.axis is not None and x.dim() > -self.axis:
            self._note_channels(x, self.axis)

    def note_faintest(self, peak: Tensor) -> None:
        self.faintest = (
            peak if self.faintest is None else peak.minimum(self.faintest.to(peak.device))
        )

    def _note_channels(self, x: Tensor, axis: int) -> None:
        """A little of calls 1, 2, 4, 8 and so on, which costs calibration next to nothing."""
        self.calls += 1
        if self.calls & (self.calls - 1):
            return
        some = x.detach()[: max(1, _MOST_VALUES // x[0].numel())].abs()
        peaks = some.movedim(axis, -1).amax(list(range(x.dim() - 1))).float()
        if self.peaks is not None and self.peaks.shape == peaks.shape:
            peaks = peaks.fmax(self.peaks.to(peaks.device))
        self.peaks, self.rows = peaks, self.rows + some.numel() // len(peaks)

    def typical(self) -> float | None:
        """The median peak of the channels that are used, if it has seen enough."""
        if self.peaks is None or self.rows < _LEAST_ROWS or not (self.peaks > 0).any():
            return None
        return float(self.peaks[self.peaks > 0].median())
