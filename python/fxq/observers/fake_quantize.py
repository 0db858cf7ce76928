"""Fake quantization of activations, with a straight-through gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import Kwargs, buffers_of, children_of
from fxq.errors import ConfigError
from fxq.observers.base import Factory, RangeObserver, check_floats
from fxq.observers.min_max import (
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    is_stock_min_max,
)
from fxq.observers.recomputing import Memory, is_recomputing, now, recall, remember
from fxq.observers.switches import Observing, Rounding
from fxq.ops.dtypes import name_of, quant_range
from fxq.ops.neutral.ranges import as_qparams

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "relu6": F.relu6}


def summands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in a graph for a sum that the fake quantizer after it will take."""
    return a, b


def _activated(x: Tensor, activation: str) -> Tensor:
    return x if activation == "none" else ACTIVATIONS[activation](x)


def _made(observer: object, bits: int | None, arguments: Kwargs) -> nn.Module:
    if isinstance(observer, nn.Module) or not callable(observer):
        raise ConfigError(
            f"observer must be a class, such as MinMaxObserver, or MinMaxObserver.with_args(...), "
            f"not a {type(observer).__name__}."
        )
    by_channel = name_of(arguments.get("qscheme")).startswith("per_channel")
    if by_channel and observer is MovingAverageMinMaxObserver:
        observer = MovingAveragePerChannelMinMaxObserver
    if bits is None:
        return observer(**arguments)
    if type(bits) is not int or not 2 <= bits <= 8:
        raise ConfigError(f"bits must be a whole number from 2 to 8, not {bits!r}.")
    if arguments.keys() & {"quant_min", "quant_max"} or arguments.get("reduce_range"):
        raise ConfigError(
            "bits sets the integer range. Drop quant_min, quant_max and reduce_range."
        )
    is_signed = quant_range(observer(**arguments))[0] == torch.int8
    first = -(2 ** (bits - 1)) if is_signed else 0
    return observer(**arguments, quant_min=first, quant_max=first + 2**bits - 1)


class FakeQuantize(Observing, Rounding):
    """Observes its input in train mode, and returns it quantized and dequantized.

    In eval mode the range stays as it is. Until there is one, the input passes unchanged. The
    gradient passes wherever a value was not clipped.
    """

    OPTIONAL = ("factors",)  # which multiply the channels before rounding, and divide them after
    _has_native_step = True

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        *,
        bits: int | None = None,
        **observer_kwargs: Any,
    ) -> None:
        limits = {"quant_min": quant_min, "quant_max": quant_max}
        given = {name: value for name, value in limits.items() if value is not None}
        super().__init__(_made(observer, bits, {**given, **observer_kwargs}))
        self._grids: Memory = []

    @classmethod
    def with_args(cls, **arguments: Any) -> Factory:
        """A factory for a `QConfig`, which makes fake quantizers with these arguments."""
        return Factory(cls).with_args(**arguments)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.activation_post_process.calculate_qparams()

    @property
    def scale(self) -> Tensor:
        return self.calculate_qparams()[0]

    @property
    def zero_point(self) -> Tensor:
        return self.calculate_qparams()[1]

    def _ratio(self) -> Tensor | None:
        """A learned factor on the observer's scale."""
        return None

    def _fused(
        self, x: Tensor, observing: Tensor | None, activation: str, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Where the host is the bottleneck, `nn.Module.__getattr__` would take longer than the op.
        observer = children_of(self)["activation_post_process"]
        if observing is not None and self._is_in_step():
            self._observe(_activated(x.detach(), activation))
            observing = None
        state = buffers_of(observer)
        return torch.ops.fxq.observe_fake_quantize.default(
            x,
            state["min_val"],
            state["max_val"],
            state["seen"],
            state["skipped"],
            observing,
            buffers_of(self)["fake_quant_enabled"],
            self._ratio(),
            observer.axis,
            observer.averaging_constant,
            observer.quant_min,
            observer.quant_max,
            observer.symmetric,
            observer.eps,
            activation,
            residual,
        )

    def _is_fused(self) -> bool:
        is_own = type(self).calculate_qparams is FakeQuantize.calculate_qparams
        return is_own and is_stock_min_max(children_of(self)["activation_post_process"])

    def _stacked_qparams(self) -> Tensor:
        observer, used = self.activation_post_process, self.fake_quant_enabled != 0
        if isinstance(observer, RangeObserver):
            used = used & torch.le(*observer.seen_range()).any()
        scale, zero_point = (
            torch.as_tensor(value).detach().to(used.device, torch.float32).reshape(-1)
            for value in self.calculate_qparams()
        )
        return as_qparams(scale, zero_point.expand_as(scale), *quant_range(observer)[1:], used)

    def latest_qparams(self) -> Tensor:
        """What an activation has just been rounded to, with a scale of zero if it was not."""
        if not self.calibrating and (qparams := recall(self._grids)) is not None:
            return qparams
        if not self._is_fused() or self.activation_post_process.per_channel:
            return self._stacked_qparams()
        return self._fused(self.fake_quant_enabled.new_empty(0), None, "none")[2]

    def _get_ready_for(self, x: Tensor) -> None:
        check_floats(self, x)
        self.follow(x)
        observer = children_of(self)["activation_post_process"]
        if getattr(observer, "per_channel", False):
            observer.get_ready_for(x)

    def _round_to(self, qparams: Tensor, x: Tensor, activation: str) -> Tensor:
        axis = getattr(self.activation_post_process, "ch_axis", 0) if len(qparams) > 1 else None
        return torch.ops.fxq.fake_quantize.default(
            x, qparams, self._ratio(), axis, activation, True
        )[0]

    def _can_add(self, x: object, residual: object) -> bool:
        """Whether the op can take the sum, which nothing else then needs to see."""
        return (
            type(self) is FakeQuantize
            and self.training
            and isinstance(x, Tensor)
            and isinstance(residual, Tensor)
            and (x.shape, x.dtype, x.device) == (residual.shape, residual.dtype, residual.device)
            and "factors" not in buffers_of(self)
            and not self._is_in_step()
        )

    def _rounded(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        self._get_ready_for(x)
        if not self.training:
            self._offer_first_range(x, partial(_activated, activation=activation))
        since, is_again, has_values = now(), is_recomputing(), x.numel() > 0
        earlier = recall(self._grids) if is_again and has_values else None
        if earlier is None and has_values and not self.calibrating and self._is_fused():
            is_step = self.training and not is_again
            observing = buffers_of(self)["observer_enabled"] if is_step else None
            y, _, qparams = self._fused(x, observing, activation, residual)
        else:
            x = x if residual is None else torch.empty_like(x).copy_(x + residual)
            if earlier is not None:
                return self._round_to(earlier, x, activation)
            self._observe(_activated(x.detach(), activation))
            if self.calibrating or not has_values:
                return _activated(x, activation)
            qparams = self._stacked_qparams()
            y = self._round_to(qparams, x, activation)
        remember(self._grids, qparams, since)
        return y

    def forward(self, x: Tensor | tuple[Tensor, Tensor], activation: str = "none") -> Tensor:
        """Fake-quantizes `x`, or the sum of two, after any "relu" or "relu6", in one op."""
        residual = None
        if isinstance(x, tuple):
            x, residual = x if self._can_add(*x) else (x[0] + x[1], None)
        if "factors" not in buffers_of(self):
            return self._rounded(x, activation, residual)
        self.follow(x)
        factors = buffers_of(self)["factors"]
        return (self._rounded(x * factors, activation, None) / factors).to(x.dtype)
