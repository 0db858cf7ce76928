"""Observers that use the smallest and largest value."""

from typing import Any

import torch
from torch import Tensor

from fxq.errors import CalibrationError, ConfigError
from fxq.observers.base import RangeObserver


def _checked_averaging(constant: float) -> float:
    if not 0 <= constant <= 1:
        raise ConfigError(f"averaging_constant must be from 0 to 1, not {constant}.")
    return constant


class MinMaxObserver(RangeObserver):
    """Covers every finite value that it has seen."""

    averaging_constant: float | None = None

    def forward(self, x: Tensor) -> Tensor:
        state = (self.min_val, self.max_val, self.skipped)
        torch.ops.fxq.observe_min_max(self._readable(x), *state, None, self.averaging_constant)
        return x


class MovingAverageMinMaxObserver(MinMaxObserver):
    """Starts at the first batch's range, and moves `averaging_constant` of the way to each next."""

    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.averaging_constant = _checked_averaging(averaging_constant)


class PerChannelMinMaxObserver(RangeObserver):
    """A `MinMaxObserver` for each index of dimension `ch_axis`."""

    per_channel = True
    averaging_constant: float | None = None

    def __init__(self, ch_axis: int = 0, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ch_axis = ch_axis

    def forward(self, x: Tensor) -> Tensor:
        data = self._readable(x)
        if data.numel() == 0:
            return x
        known = len(self.min_val)
        if not -x.dim() <= self.ch_axis < x.dim() or known not in (0, x.size(self.ch_axis)):
            raise CalibrationError(
                f"{type(self).__name__} expects {known or 'its'} channels in dimension "
                f"{self.ch_axis}, but got shape {tuple(x.shape)}."
            )
        if not known:
            self._start_ranges((x.size(self.ch_axis),))
        state = (self.min_val, self.max_val, self.skipped)
        torch.ops.fxq.observe_min_max(data, *state, self.ch_axis, self.averaging_constant)
        return x

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The number of channels comes with the first batch, or else from here.
        saved = state_dict.get(prefix + "min_val")
        if saved is not None and saved.shape != self.min_val.shape:
            self._start_ranges(tuple(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


class MovingAveragePerChannelMinMaxObserver(PerChannelMinMaxObserver):
    """A `MovingAverageMinMaxObserver` for each index of dimension `ch_axis`."""

    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.averaging_constant = _checked_averaging(averaging_constant)
