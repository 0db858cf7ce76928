"""What all observers share: the integer range, factories, and the step from a range to a scale."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq.errors import CalibrationError, ConfigError
from fxq.ops.buffers import FixedDtypeModule
from fxq.ops.dtypes import plain_dtype, scheme_name
from fxq.ops.weights import SMALLEST_SCALE


@dataclass(frozen=True, repr=False)
class Factory:
    """A class with some of its arguments. Unlike a partial, equal ones compare equal."""

    cls: type[nn.Module]
    arguments: tuple[tuple[str, Any], ...] = ()

    def __call__(self, **more: Any) -> nn.Module:
        return self.cls(**{**dict(self.arguments), **more})

    def with_args(self, **more: Any) -> "Factory":
        return Factory(self.cls, tuple(sorted({**dict(self.arguments), **more}.items())))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments)
        return f"{self.cls.__name__}.with_args({arguments})"


class ObserverBase(FixedDtypeModule, abc.ABC):
    """Returns its input unchanged, and remembers enough of it to choose quantization parameters.

    A subclass defines `forward` and `calculate_qparams`.
    """

    def __init__(
        self,
        dtype: torch.dtype = torch.uint8,
        qscheme: object = "per_tensor_affine",
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
    ) -> None:
        super().__init__()
        self.dtype = plain_dtype("An observer's dtype", dtype, torch.uint8, torch.int8)
        self.qscheme = scheme_name(qscheme)
        limits = torch.iinfo(self.dtype)
        self.quant_min = limits.min if quant_min is None else quant_min
        self.quant_max = limits.max if quant_max is None else quant_max
        if reduce_range:
            self.quant_min, self.quant_max = self.quant_min // 2, self.quant_max // 2
        if not limits.min <= self.quant_min <= 0 < self.quant_max <= limits.max:
            raise ConfigError(
                f"quant_min={self.quant_min} and quant_max={self.quant_max} must lie within "
                f"{self.dtype}, with quant_min <= 0 < quant_max."
            )

    @classmethod
    def with_args(cls, **arguments: Any) -> Factory:
        """A factory for a `QConfig`, which makes observers with these arguments."""
        return Factory(cls).with_args(**arguments)

    @abc.abstractmethod
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """The float32 scales and int32 zero points: one of each, or one for each channel."""


class RangeObserver(ObserverBase):
    """An observer that keeps the smallest and largest finite value, and counts the others."""

    min_val: Tensor
    max_val: Tensor
    skipped: Tensor
    per_channel = False

    def __init__(
        self,
        dtype: torch.dtype = torch.uint8,
        qscheme: object = None,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        *,
        eps: float = SMALLEST_SCALE,
        is_dynamic: bool = False,
    ) -> None:
        if is_dynamic:
            raise ConfigError("For dynamic quantization, use fxq.default_dynamic_qconfig.")
        granularity = "per_channel" if self.per_channel else "per_tensor"
        scheme = f"{granularity}_affine" if qscheme is None else qscheme
        super().__init__(dtype, scheme, reduce_range, quant_min, quant_max)
        self._scheme_was_given = qscheme is not None
        if not self.qscheme.startswith(granularity):
            raise ConfigError(
                f"{type(self).__name__} needs a {granularity} qscheme, not {self.qscheme}."
            )
        self.eps = max(float(eps), SMALLEST_SCALE)
        self._start_ranges((0,) if self.per_channel else ())
        self.register_buffer("skipped", torch.zeros((), dtype=torch.int64))

    def _start_ranges(self, shape: tuple[int, ...]) -> None:
        # An inference tensor could not be loaded into or reset afterwards.
        with torch.inference_mode(False):
            self.register_buffer("min_val", torch.full(shape, math.inf, dtype=torch.float32))
            self.register_buffer("max_val", torch.full(shape, -math.inf, dtype=torch.float32))

    @property
    def symmetric(self) -> bool:
        return self.qscheme.endswith("symmetric")

    def prefer_symmetric(self) -> None:
        """For weights, which have no zero point. A qscheme that was asked for stays."""
        if not self._scheme_was_given:
            self.qscheme = self.qscheme.replace("affine", "symmetric")

    def has_data(self) -> bool:
        return bool((self.min_val <= self.max_val).any())

    def chosen_range(self) -> tuple[Tensor, Tensor]:
        return self.min_val, self.max_val

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.has_data():
            # Empty and all-NaN tensors say nothing, and any grid holds nothing equally well.
            low = high = torch.zeros(max(1, self.min_val.numel()), dtype=torch.float64)
        else:
            low, high = (end.double().reshape(-1) for end in self.chosen_range())
        low, high = low.clamp(max=0), high.clamp(min=0)
        middle = (self.quant_min + self.quant_max + 1) // 2
        if self.symmetric:
            scale = torch.maximum(-low, high) / max(1, self.quant_max - middle)
        else:
            scale = (high - low) / (self.quant_max - self.quant_min)
        largest = torch.finfo(torch.float32).max
        scale = torch.where(scale > 0, scale.clamp(self.eps, largest), 1.0).float()
        if self.symmetric:
            return scale, torch.full_like(scale, middle, dtype=torch.int32)
        zero_point = (self.quant_min - low / scale).round().clamp(self.quant_min, self.quant_max)
        return scale, zero_point.int()

    def _readable(self, x: Tensor) -> Tensor:
        if not (isinstance(x, Tensor) and x.is_cpu and x.is_floating_point()):
            found = f"{x.dtype} on {x.device}" if isinstance(x, Tensor) else type(x).__name__
            raise CalibrationError(
                f"{type(self).__name__} takes floating-point CPU tensors, not {found}."
            )
        return x.detach() if x.requires_grad else x

    def extra_repr(self) -> str:
        if not self.has_data():
            return "no data"
        return f"min={self.min_val.min():.4g}, max={self.max_val.max():.4g}"
