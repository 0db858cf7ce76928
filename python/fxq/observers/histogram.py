"""An observer that may clip rare large values to gain precision for the rest."""

from typing import Any

import torch
from torch import Tensor

from fxq.errors import ConfigError, check_choice
from fxq.observers.base import RangeObserver


class HistogramObserver(RangeObserver):
    """Counts values in `bins` bins, and picks the range from the counts.

    `method` is `"mse"` for the least squared error, `"percentile"` to keep `percentile` percent of
    the values at each end, or `"entropy"` for the least KL divergence. The counts do not depend on
    the order of the batches or on the number of threads.
    """

    histogram: Tensor

    def __init__(
        self,
        bins: int = 2048,
        *args: Any,
        method: str = "mse",
        percentile: float = 99.99,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_choice("histogram method", method, ("mse", "percentile", "entropy"))
        if not 4 <= bins <= 2**16:
            raise ConfigError(f"bins must be from 4 to 65536, not {bins}.")
        if not 50 < percentile <= 100:
            raise ConfigError(f"percentile must be over 50 and at most 100, not {percentile}.")
        self.method, self.percentile = method, percentile
        with torch.inference_mode(False):
            self.register_buffer("histogram", torch.zeros(bins, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        self.get_ready_for(x)
        torch.ops.fxq.observe_histogram(x, self.min_val, self.max_val, self.histogram, self.skipped)
        return x

    def chosen_range(self) -> tuple[Tensor, Tensor]:
        state = (self.min_val, self.max_val, self.histogram)
        steps = self.quant_max - self.quant_min
        ends = torch.ops.fxq.search_range(
            *state, self.method, steps, self.symmetric, self.percentile
        )
        return ends[:1], ends[1:]
