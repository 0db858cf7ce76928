"""Quantizes values that come from Python code, which may take a branch that calibration did not.

`seen` is the smallest and the largest value of calibration.
"""

import torch
from torch import Tensor

from fxq.errors import InputError, warn
from fxq.nn.int8 import Entry
from fxq.ops import definitions
from fxq.ops.devices import library


class _Guarded(Entry):
    def __init__(
        self, grid: Tensor, seen: Tensor, debug: bool, smoothing: Tensor | None = None
    ) -> None:
        super().__init__(debug, output_grid=grid, seen=seen, smoothing=smoothing)

    def fitted_grid(self, x: Tensor) -> Tensor:
        if self.debug:
            return definitions.fitted_grid(x, self.output_grid, self.seen)
        return torch.ops.fxq.fitted_grid(x, self.output_grid, self.seen)


class FittedQuantize(_Guarded):
    """For layers that write float. They can take any grid, so a misfit gets one of its own."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.smoothed(x)
        grid = self.fitted_grid(x)
        return self.quantize(x, grid), grid


def check_fit(x: Tensor, grid: Tensor, seen: Tensor, subject: str) -> None:
    """Raises if `x` has moved out of its range. Outliers and silence happen, so they only warn."""
    x = x.detach().float().nan_to_num(0.0, 0.0, 0.0)
    excess = x - x.clamp(seen[0], seen[1])
    share = float(excess.square().sum() / x.square().sum())
    is_common = int(excess.count_nonzero()) >= max(min(8, x.numel() // 2), x.numel() // 50)
    remedy = "Calibrate on inputs like this one, and on every branch of the model."
    if is_common and share > 0.01:
        raise InputError(
            f"{subject} lies far outside all that calibration saw there, so the result would be "
            f"wrong. {remedy} To clip such values instead, convert with check_ranges=False."
        )
    if not torch.jit.is_scripting():
        if share > 0.25:
            warn(f"{subject} has outliers that hold much of its energy, and are clipped. {remedy}")
        elif bool(x.abs().max() < 4 * grid[0]):
            warn(f"{subject} is so small that rounding leaves little of it. {remedy}")


class CheckedQuantize(_Guarded):
    """For a longer int8 region, whose inner grids would not fit either."""

    def __init__(
        self,
        grid: Tensor,
        seen: Tensor,
        debug: bool,
        description: str,
        smoothing: Tensor | None = None,
    ) -> None:
        super().__init__(grid, seen, debug, smoothing)
        self.subject = description[0].upper() + description[1:]

    def forward(self, x: Tensor) -> Tensor:
        x = self.smoothed(x)
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if torch.compiler.is_compiling():
                return torch.ops.fxq.checked_quantize(x, self.output_grid, self.seen, self.subject)
        if not torch.equal(self.fitted_grid(x), self.output_grid):
            check_fit(x, self.output_grid, self.seen, self.subject)
        return self.quantize(x, self.output_grid)


def _checked_quantize(x: Tensor, grid: Tensor, seen: Tensor, subject: str) -> Tensor:
    """As one op, since a compiler cannot follow its branches."""
    if not torch.equal(torch.ops.fxq.fitted_grid(x, grid, seen), grid):
        check_fit(x, grid, seen, subject)
    return torch.ops.fxq.quantize(x, grid)


library.define("checked_quantize(Tensor x, Tensor grid, Tensor seen, str subject) -> Tensor")
library.impl("checked_quantize", _checked_quantize, "CPU")
torch.library.register_fake(
    "fxq::checked_quantize", lambda x, *_: torch.empty_like(x, dtype=torch.uint8), lib=library
)
