"""A fake quantizer whose scale the optimizer learns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq.errors import ConfigError
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.min_max import MovingAverageMinMaxObserver, is_stock_min_max
from fxq.ops.clipping import least_error_range
from fxq.ops.neutral.ranges import qparams


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.float().clamp(-20, 20).exp()


class LearnableFakeQuantize(FakeQuantize):
    """Learns its scale by the gradient of LSQ (Esser et al. 2020).

    Calibration, or else the first training batch, sets the range with the least squared error, and
    with it the zero point. The scale is then that range's times `exp(log_ratio)`. Learning the
    ratio keeps the scale positive, makes one learning rate fit scales of any size, and means that
    no forward has to write to a parameter.
    """

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        *,
        bits: int | None = None,
        **observer_kwargs: Any,
    ) -> None:
        super().__init__(observer, quant_min, quant_max, bits=bits, **observer_kwargs)
        made = self.activation_post_process
        if not is_stock_min_max(made):
            raise ConfigError(
                f"LearnableFakeQuantize chooses its own range, and cannot use {type(made).__name__}"
                ". Use MinMaxObserver or PerChannelMinMaxObserver, or leave out observer."
            )
        self.log_ratio = nn.Parameter(torch.zeros(made.min_val.numel(), dtype=torch.float32))
        # It only saves a search. The buffers decide, on the device, whether one counts.
        self._has_searched = False

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        observer = self.activation_post_process
        ratio = self._ratio().detach() if len(self.log_ratio) else None
        low, high = observer.seen_range()
        scale, zero_point = qparams(low, high, observer.grid_rule, ratio)
        return scale, zero_point.int()

    def _ratio(self) -> Tensor:
        return ratio_of(self.log_ratio)

    def _is_fused(self) -> bool:
        return True

    def _size_for(self, channels: int) -> None:
        # The parameter stays the same object, since an optimizer may have it already.
        with torch.inference_mode(False):
            self.log_ratio.data = self.log_ratio.new_zeros(channels)

    def _get_ready_for(self, x: Tensor) -> None:
        super()._get_ready_for(x)
        if not len(self.log_ratio):
            self._size_for(len(self.activation_post_process.min_val))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if not len(self.log_ratio) and prefix + "log_ratio" in state_dict:
            self._size_for(len(state_dict[prefix + "log_ratio"]))
        super()._load_from_state_dict(state_dict, prefix, *args)
        seen = self.activation_post_process.seen
        seen = state_dict.get(prefix + "activation_post_process.seen", seen)
        self._has_searched = not seen.is_meta and bool(seen.any())

    def _search(self, x: Tensor, activation: str, enabled: Tensor | None) -> None:
        observer = self.activation_post_process
        ends = least_error_range(x, observer.axis, observer.grid_rule, activation)
        observer.take_in(ends, 0 if observer.per_channel else None, None, enabled)
        self._has_searched = True

    def _observe(self, x: Tensor) -> None:
        if self.calibrating and x.numel():
            self._search(x, "none", None)

    def _lacks_range(self) -> Tensor:
        """All zeros, as from a layer that starts at zero, do not count as a range."""
        observer = self.activation_post_process
        return self.observer_enabled * ((observer.min_val == 0) & (observer.max_val == 0)).all()

    def _range_update(self, x: Tensor, activation: str) -> tuple[Tensor | None, float | None]:
        if not self._is_training_step():
            return None, None
        if not self._has_searched and self._is_enabled():
            self._search(x, activation, self._lacks_range())
        return self._lacks_range(), None
