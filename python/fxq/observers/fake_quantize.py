"""Rounding that training can see, and differentiate through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq.observers.base import Factory, RangeObserver
from fxq.observers.min_max import MovingAverageMinMaxObserver


class _RoundThrough(torch.autograd.Function):
    """The gradient passes unchanged, except where a value was clipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> Tensor:
        steps = (x.float() * scale.reciprocal()).round_()
        kept = steps.clamp(low, high)
        ctx.save_for_backward(kept == steps)
        return kept.mul_(scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * ctx.saved_tensors[0], None, None, None


class FakeQuantize(nn.Module):
    """Observes its input in train mode, and returns it rounded to the observer's grid.

    In eval mode the range stays as it is. Until there is one, the input passes unchanged.
    """

    observer_enabled: Tensor
    fake_quant_enabled: Tensor

    def __init__(
        self,
        observer: Callable[..., nn.Module] = MovingAverageMinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        **observer_kwargs: Any,
    ) -> None:
        super().__init__()
        limits = {"quant_min": quant_min, "quant_max": quant_max}
        given = {name: value for name, value in limits.items() if value is not None}
        self.activation_post_process: Any = observer(**given, **observer_kwargs)
        self.register_buffer("observer_enabled", torch.tensor(True))
        self.register_buffer("fake_quant_enabled", torch.tensor(True))

    @classmethod
    def with_args(cls, **arguments: Any) -> Factory:
        """A factory for a `QConfig`, which makes fake quantizers with these arguments."""
        return Factory(cls).with_args(**arguments)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self.activation_post_process.calculate_qparams()

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled.fill_(enabled)

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.fake_quant_enabled.fill_(enabled)

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def forward(self, x: Tensor) -> Tensor:
        observer = self.activation_post_process
        if self.training and self.observer_enabled:
            observer(x.detach())
        if not self.fake_quant_enabled or (
            isinstance(observer, RangeObserver) and not observer.has_data()
        ):
            return x
        scale, zero_point = (torch.as_tensor(v).float() for v in observer.calculate_qparams())
        shape = [1] * x.dim()
        if scale.numel() > 1:
            shape[observer.ch_axis] = -1
        low, high = getattr(observer, "quant_min", 0), getattr(observer, "quant_max", 255)
        limits = (end.reshape(shape) for end in (low - zero_point, high - zero_point))
        return _RoundThrough.apply(x, scale.reshape(shape), *limits)


class ObserveInTraining(nn.Module):
    """A range that is recorded but never rounded to, and that validation must not move."""

    def __init__(self, observer: nn.Module) -> None:
        super().__init__()
        self.activation_post_process = observer
        self.observer_enabled = nn.Buffer(torch.tensor(True))

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled.fill_(enabled)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.observer_enabled:
            self.activation_post_process(x.detach())
        return x
