"""What all observers share: the integer range, factories, and the step from a range to a scale."""

import abc
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxq.errors import CalibrationError, ConfigError
from fxq.observers.peaks import Peaks
from fxq.ops.buffers import FixedDtypeModule
from fxq.ops.dtypes import plain_dtype, scheme_name
from fxq.ops.neutral.ranges import QParamsRule, choose_qparams, current_range
from fxq.ops.weights import SMALLEST_SCALE


@dataclass(frozen=True, repr=False)
class Factory:
    """A class with some of its arguments. Unlike a partial, equal ones compare equal."""

    cls: type[nn.Module]
    arguments: tuple[tuple[str, Any], ...] = ()

    def __call__(self, **more: object) -> nn.Module:
        return self.cls(**{**dict(self.arguments), **more})

    def with_args(self, **more: Any) -> "Factory":
        return Factory(self.cls, tuple(sorted({**dict(self.arguments), **more}.items())))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments)
        return f"{self.cls.__name__}.with_args({arguments})"


def check_floats(taker: nn.Module, x: object) -> None:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise CalibrationError(f"{type(taker).__name__} takes floating-point tensors, not {found}.")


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
    seen: Tensor | None  # see `current_range`
    per_channel = False
    peaks: Peaks | None = None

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
        self.register_buffer("skipped", torch.zeros((), dtype=torch.int64))
        self.register_buffer("seen", None)
        self._start_ranges((0,) if self.per_channel else ())

    def _start_ranges(self, shape: tuple[int, ...]) -> None:
        empty = {"min_val": math.inf, "max_val": -math.inf}
        if self.seen is not None:
            empty = dict.fromkeys([*empty, "seen"], 0)
        # An inference tensor could not be loaded into or reset afterwards.
        with torch.inference_mode(False):
            for name, value in empty.items():
                self.register_buffer(name, self.skipped.new_full(shape, value, dtype=torch.float32))

    def keep_finite(self) -> None:
        """Changes to a state without infinities, which would poison an average of the model."""
        if self.seen is None:
            known = self.min_val <= self.max_val
            self.min_val, self.max_val = self.min_val.where(known, 0), self.max_val.where(known, 0)
            self.seen = known.float()

    @property
    def symmetric(self) -> bool:
        return self.qscheme.endswith("symmetric")

    def prefer_symmetric(self) -> None:
        """Makes the observer symmetric, as weights are, unless a qscheme was asked for."""
        if not self._scheme_was_given:
            self.qscheme = self.qscheme.replace("affine", "symmetric")

    @property
    def qparams_rule(self) -> QParamsRule:
        return QParamsRule(self.quant_min, self.quant_max, self.symmetric, self.eps)

    def seen_range(self) -> tuple[Tensor, Tensor]:
        """Each channel's ends, with low > high where it has none."""
        if self.min_val.numel() == 0:
            return self.min_val.new_full((1,), math.inf), self.max_val.new_full((1,), -math.inf)
        return current_range(self.min_val, self.max_val, self.seen)

    def has_data(self) -> bool:
        return bool(torch.le(*self.seen_range()).any())

    def chosen_range(self) -> tuple[Tensor, Tensor]:
        return self.seen_range()

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        scale, zero_point = choose_qparams(*self.chosen_range(), self.qparams_rule)
        return scale, zero_point.int()

    def get_ready_for(self, x: Tensor) -> None:
        check_floats(self, x)
        self.follow(x)
        if self.peaks is not None:
            self.peaks.note(x)

    def extra_repr(self) -> str:
        if self.min_val.is_meta or not self.has_data():
            return "no data"
        low, high = self.seen_range()
        return f"min={low.min():.4g}, max={high.max():.4g}"
