"""Quantizes values that come from Python code, which may take a branch that calibration did not.

`seen` is the smallest and the largest value of calibration.
"""

import torch
from torch import Tensor

from fxq.errors import InputError
from fxq.nn.int8 import Int8Module
from fxq.ops import definitions


class _Guarded(Int8Module):
    def __init__(self, grid: Tensor, seen: Tensor, debug: bool) -> None:
        super().__init__(debug, output_grid=grid, seen=seen)

    def fitted_grid(self, x: Tensor) -> Tensor:
        if self.debug:
            return definitions.fitted_grid(x, self.output_grid, self.seen)
        return torch.ops.fxq.fitted_grid(x, self.output_grid, self.seen)

    def quantize(self, x: Tensor, grid: Tensor) -> Tensor:
        if self.debug:
            return definitions.quantize(x, grid)
        return torch.ops.fxq.quantize(x, grid)


class FittedQuantize(_Guarded):
    """For layers that write float. They can take any grid, so a misfit gets one of its own."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        grid = self.fitted_grid(x)
        return self.quantize(x, grid), grid


def _is_far_outside(x: Tensor, seen: Tensor) -> bool:
    """A few outliers are not enough: those get clipped wherever they turn up."""
    x = x.detach().float().nan_to_num(0.0, 0.0, 0.0)
    excess = x - x.clamp(seen[0], seen[1])
    is_common = int(excess.count_nonzero()) >= max(8, x.numel() // 50)
    return is_common and bool(excess.square().sum() * 100 > x.square().sum())


class CheckedQuantize(_Guarded):
    """For a longer int8 region, whose inner grids would not fit either."""

    def __init__(self, grid: Tensor, seen: Tensor, debug: bool, description: str) -> None:
        super().__init__(grid, seen, debug)
        self.subject = description[0].upper() + description[1:]

    def forward(self, x: Tensor) -> Tensor:
        if not torch.equal(self.fitted_grid(x), self.output_grid) and _is_far_outside(x, self.seen):
            raise InputError(
                f"{self.subject} lies far outside all that calibration saw there, so the result "
                "would be wrong. Calibrate on inputs like this one, and on every branch of the "
                "model. To clip such values instead, convert with check_ranges=False."
            )
        return self.quantize(x, self.output_grid)
