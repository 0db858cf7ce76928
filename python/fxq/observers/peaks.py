"""The size of each channel of a value that has one range, for convert to judge that range by."""

import torch
from torch import Tensor

_MOST_VALUES = 1 << 18  # of one call, or else one item
_LEAST_ROWS = 16


class ChannelPeaks:
    """It reads a little of calls 1, 2, 4, 8 and so on, which costs calibration next to nothing."""

    def __init__(self, axis: int) -> None:
        self.axis, self.calls, self.rows = axis, 0, 0
        self.peaks: Tensor | None = None

    def note(self, x: Tensor) -> None:
        if torch.compiler.is_compiling() or x.dim() <= -self.axis or not x.numel():
            return
        self.calls += 1
        if self.calls & (self.calls - 1):
            return
        some = x.detach()[: max(1, _MOST_VALUES // x[0].numel())].abs()
        peaks = some.movedim(self.axis, -1).amax(list(range(x.dim() - 1))).float()
        if self.peaks is not None and self.peaks.shape == peaks.shape:
            peaks = peaks.fmax(self.peaks.to(peaks.device))
        self.peaks, self.rows = peaks, self.rows + some.numel() // len(peaks)

    def typical(self) -> float | None:
        """The median peak of the channels that are used, if it has seen enough."""
        if self.peaks is None or self.rows < _LEAST_ROWS or not (self.peaks > 0).any():
            return None
        return float(self.peaks[self.peaks > 0].median())
