"""A fake quantizer whose scale the optimizer learns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import StateDict
from fxq.errors import ConfigError
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.min_max import (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    PerChannelMinMaxObserver,
    is_stock_min_max,
)
from fxq.observers.switches import Observing
from fxq.ops.clipping import best_fraction
from fxq.ops.neutral.ranges import choose_qparams


def ratio_of(log_ratio: Any) -> Tensor:
    if hasattr(log_ratio, "device_mesh"):
        # FSDP has sharded it with a block that is not running, as at the border between two.
        from torch.distributed.tensor import Partial

        log_ratio = log_ratio.full_tensor(
            grad_placements=[Partial("avg")] * log_ratio.device_mesh.ndim
        )
    return log_ratio.float().clamp(-20, 20).exp()


class LearnableFakeQuantize(FakeQuantize):
    """Learns its scale by the gradient of LSQ (Esser et al. 2020).

    The scale is the observer's, times the fraction that gave the least squared error on the first
    data, times `exp(log_ratio)`. Learning a ratio keeps the scale positive, makes one learning rate
    fit scales of any size, and keeps up with a layer that starts at zero and grows.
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
                f"LearnableFakeQuantize chooses what to clip, and cannot use {type(made).__name__}"
                ". Use MinMaxObserver or PerChannelMinMaxObserver, or leave out observer."
            )
        self.log_ratio = nn.Parameter(torch.zeros(made.min_val.numel(), dtype=torch.float32))
        # The fraction is held as a range's upper end, so that it is averaged and merged like one.
        self.fraction = Observing(
            PerChannelMinMaxObserver() if made.per_channel else MinMaxObserver()
        )
        if made.per_channel:
            self._size_for(made.min_val.numel())
        self._note_search(done=False)

    def _note_search(self, done: bool) -> None:
        """Notes whether to skip the search. The buffers decide whether a search counts."""
        # A compiled forward cannot always set an attribute, but the op can set this tensor.
        self._searched, self._skips_search = torch.tensor(done, device="cpu"), done

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        observer = self.activation_post_process
        ratio = self._ratio().detach() if len(self.log_ratio) else None
        low, high = observer.seen_range()
        scale, zero_point = choose_qparams(low, high, observer.qparams_rule, ratio)
        return scale, zero_point.int()

    def _ratio(self) -> Tensor:
        found = self.fraction.activation_post_process
        return ratio_of(self.log_ratio) * (found.max_val / found.seen).nan_to_num(1)

    def _is_fused(self) -> bool:
        return True

    def _size_for(self, channels: int) -> None:
        self.fraction.activation_post_process._start_ranges((channels,))
        # The parameter stays the same object, since an optimizer may have it already.
        with torch.inference_mode(False):
            self.log_ratio.data = self.log_ratio.new_zeros(channels)

    def _get_ready_for(self, x: Tensor) -> None:
        super()._get_ready_for(x)
        if not len(self.log_ratio):
            self._size_for(len(self.activation_post_process.min_val))

    def _load_from_state_dict(self, state_dict: StateDict, prefix: str, *args: object) -> None:
        if not len(self.log_ratio) and prefix + "log_ratio" in state_dict:
            self._size_for(len(state_dict[prefix + "log_ratio"]))
        super()._load_from_state_dict(state_dict, prefix, *args)
        seen = state_dict.get(prefix + "fraction.activation_post_process.seen")
        if seen is not None:
            self._note_search(not seen.is_meta and bool(seen.any()))

    def _search(
        self, x: Tensor, activation: str, done: Tensor | None, enabled: Tensor | None
    ) -> None:
        observer, found = self.activation_post_process, self.fraction.activation_post_process
        fraction = best_fraction(x, observer.axis, observer.qparams_rule, activation, done)
        found.take_in(fraction, found.axis, None, enabled)
        if not torch.compiler.is_compiling():
            self._note_search(done=True)

    def _observe(self, x: Tensor) -> None:
        super()._observe(x)
        if self.calibrating and x.numel():
            self._search(x, "none", None, None)

    def _fused(
        self, x: Tensor, observing: Tensor | None, activation: str, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if observing is not None and not self._skips_search and self._is_enabled():
            is_first = (self.fraction.activation_post_process.seen == 0).all()
            self._search(x, activation, self._searched, observing * is_first)
        return super()._fused(x, observing, activation, residual)
