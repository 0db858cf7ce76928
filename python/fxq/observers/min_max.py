"""Observers that use the smallest and largest value."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from fxq._torch import StateDict
from fxq.errors import CalibrationError, ConfigError
from fxq.observers.base import RangeObserver


def _checked_averaging(constant: float) -> float:
    if not 0 <= constant <= 1:
        raise ConfigError(f"averaging_constant must be from 0 to 1, not {constant}.")
    return constant


class MinMaxBase(RangeObserver):
    averaging_constant: float | None = None

    @property
    def axis(self) -> int | None:
        return None

    def take_in(
        self, x: Tensor, axis: int | None, averaging: float | None, enabled: Tensor | None = None
    ) -> None:
        state = (self.min_val, self.max_val, self.skipped)
        torch.ops.fxq.observe_min_max(x, *state, axis, averaging, self.seen, enabled)

    def forward(self, x: Tensor) -> Tensor:
        self.get_ready_for(x)
        if x.numel():
            self.take_in(x, self.axis, self.averaging_constant)
        return x


class MinMaxObserver(MinMaxBase):
    """Covers every finite value that it has seen."""


class MovingAverageMinMaxObserver(MinMaxObserver):
    """Starts at the first batch's range, and moves `averaging_constant` of the way to each next."""

    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.averaging_constant = _checked_averaging(averaging_constant)


class PerChannelMinMaxObserver(MinMaxBase):
    """A `MinMaxObserver` for each index of dimension `ch_axis`."""

    per_channel = True

    def __init__(self, ch_axis: int = 0, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ch_axis = ch_axis

    @property
    def axis(self) -> int:
        return self.ch_axis

    def get_ready_for(self, x: Tensor) -> None:
        super().get_ready_for(x)
        if x.numel() == 0:
            return
        known = len(self.min_val)
        if not -x.dim() <= self.ch_axis < x.dim() or known not in (0, x.size(self.ch_axis)):
            raise CalibrationError(
                f"{type(self).__name__} expects {known or 'its'} channels in dimension "
                f"{self.ch_axis}, but got shape {tuple(x.shape)}."
            )
        if not known:
            self._start_ranges((x.size(self.ch_axis),))

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: object) -> None:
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


def _within_wall(wanted: Tensor, seen: Tensor) -> Tensor:
    """An end that several channels reach is an activation's limit, such as ReLU6's."""
    is_wall = (seen >= seen.max() * 0.999).count_nonzero() > 1
    return wanted.clamp(max=seen.max()) if is_wall else wanted


class DepthwiseObserver(PerChannelMinMaxObserver):
    """Leaves each channel room, since a few batches show less of one than of a whole tensor."""

    _ROOM, _QUIETEST = 1.5, 1 / 16  # the second is of a typical channel's range

    def chosen_range(self) -> tuple[Tensor, Tensor]:
        low, high = self.seen_range()
        low, high = low.clamp(max=0), high.clamp(min=0)
        if not (is_live := high > low).any():
            return low, high
        share = torch.where(is_live, self._QUIETEST, 1.0)
        least = (low * self._ROOM).minimum(low[is_live].median() * share)
        most = (high * self._ROOM).maximum(high[is_live].median() * share)
        return -_within_wall(-least, -low), _within_wall(most, high)


STOCK = (
    DepthwiseObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    PerChannelMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
)


def is_stock_min_max(observer: object) -> TypeGuard[MinMaxBase]:
    """Whether a fused op can do this observer's work. A subclass may do it differently."""
    return type(observer) in STOCK
