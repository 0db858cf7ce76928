"""Turns what an observer has learned into the numbers that the int8 ops take."""

import enum
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxq.errors import CalibrationError, ConfigError
from fxq.observers.base import RangeObserver
from fxq.observers.learnable import LearnableFakeQuantize
from fxq.observers.markers import DynamicRange, WideRange
from fxq.ops.dtypes import name_of, quant_range
from fxq.ops.weights import SMALLEST_SCALE
from fxq.stored import Stored

ObserverFactory = Callable[[], nn.Module]


class Mode(Stored, enum.Enum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight-only"


def unwrapped(module: Any) -> Any:
    """The observer inside a fake quantizer, or else the module itself."""
    return getattr(module, "activation_post_process", module)


def _make(factory: ObserverFactory, role: str) -> nn.Module:
    try:
        observer = factory()
    except TypeError as error:
        raise ConfigError(f"The {role} factory {factory!r} cannot be called: {error}.") from error
    if not (isinstance(observer, nn.Module) and hasattr(observer, "calculate_qparams")):
        raise ConfigError(
            f"The {role} factory made a {type(observer).__name__}, but an observer is an nn.Module "
            "with a calculate_qparams method. Subclass fxq.ObserverBase."
        )
    return observer


def _scheme(observer: nn.Module) -> str:
    return name_of(getattr(observer, "qscheme", ""))


def activation_observer(factory: ObserverFactory) -> nn.Module:
    """An observer or a fake quantizer, whichever the factory makes."""
    made = _make(factory, "activation")
    observer = unwrapped(made)
    quant_range(observer)
    if _scheme(observer).startswith("per_channel"):
        raise ConfigError(
            f"Activations have one scale for each tensor, so {type(observer).__name__} cannot "
            "observe them. Use MinMaxObserver or HistogramObserver, which become per-channel "
            "before depthwise convs."
        )
    return made


def mode_of(factory: ObserverFactory) -> Mode:
    """What an activation factory asks for."""
    marker = type(unwrapped(_make(factory, "activation")))
    return {DynamicRange: Mode.DYNAMIC, WideRange: Mode.WEIGHT_ONLY}.get(marker, Mode.STATIC)


def row_quant_max(factory: ObserverFactory) -> int:
    """The quant_max of per-token quantization."""
    observer = unwrapped(_make(factory, "activation"))
    return observer.quant_max - observer.quant_min if isinstance(observer, DynamicRange) else 255


def learns_scale(factory: ObserverFactory) -> bool:
    return isinstance(_make(factory, "weight"), LearnableFakeQuantize)


def weight_observer(factory: ObserverFactory) -> nn.Module:
    observer = unwrapped(_make(factory, "weight"))
    if isinstance(observer, RangeObserver):
        observer.prefer_symmetric()
    off_axis = _scheme(observer).startswith("per_channel") and getattr(observer, "ch_axis", 0) != 0
    # The user's own observer may only have inherited its qscheme, so convert checks its results.
    if off_axis or (isinstance(observer, RangeObserver) and not observer.symmetric):
        raise ConfigError(
            f"Weights are symmetric, per tensor or along axis 0, but {type(observer).__name__} has "
            f"qscheme {_scheme(observer)} and ch_axis {getattr(observer, 'ch_axis', None)}. Use "
            "PerChannelMinMaxObserver.with_args(qscheme='per_channel_symmetric')."
        )
    return observer


def checked_qparams(observer: Any, where: str) -> tuple[Tensor, Tensor]:
    scale, zero_point = (
        torch.as_tensor(v).detach().reshape(-1) for v in observer.calculate_qparams()
    )
    if not (scale.isfinite() & (scale > 0)).all():
        raise CalibrationError(f"The observer of {where} gave the scale {scale.tolist()!s:.60}.")
    return scale.float().clamp(min=SMALLEST_SCALE), zero_point


def qparams_of(module: nn.Module, where: str, shape: tuple[int, ...] = ()) -> Tensor:
    """Returns `[scale, zero_point, quant_min, quant_max]`, with int8 moved up into uint8.

    Each of those has this shape, which is empty unless they are per-channel.
    """
    observer = unwrapped(module)
    # A fake quantizer may have learned another scale than its observer's.
    scale, zero_point = checked_qparams(
        module if hasattr(module, "calculate_qparams") else observer, where
    )
    dtype, low, high = quant_range(observer)
    counts = {len(scale), len(zero_point), math.prod(shape)}
    if len(counts) > 1 or not ((low <= zero_point) & (zero_point <= high)).all():
        raise CalibrationError(
            f"The observer of {where} must give one scale, and one zero point from {low} to {high}."
        )
    shift = 128 if dtype == torch.int8 else 0
    qdata = (zero_point.float().round(), *(torch.full_like(scale, end) for end in (low, high)))
    return torch.stack([scale, *(values + shift for values in qdata)]).view(4, *shape).cpu()
