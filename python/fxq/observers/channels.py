"""Per-channel ranges for the inputs of depthwise convs, which never add across channels."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fxq.observers.base import RangeObserver
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.histogram import HistogramObserver
from fxq.observers.learnable import LearnableFakeQuantize
from fxq.observers.min_max import (
    DepthwiseObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)
from fxq.observers.reading import ObserverFactory, activation_observer, unwrapped


def may_go_per_channel(factory: ObserverFactory) -> bool:
    """Whether it makes one of fxq's own observers, and leaves the granularity open."""
    made = activation_observer(factory)
    observer = unwrapped(made)
    is_stock = type(observer) in (MinMaxObserver, MovingAverageMinMaxObserver) or (
        type(observer) is HistogramObserver and observer.method == "mse"
    )
    is_plain = made is observer or type(made) in (FakeQuantize, LearnableFakeQuantize)
    return is_stock and is_plain and not observer._scheme_was_given


def _sized(like: RangeObserver, shape: tuple[int, ...], training: bool) -> nn.Module:
    options = {name: getattr(like, name) for name in ("dtype", "quant_min", "quant_max", "eps")}
    cls: Callable[..., RangeObserver] = PerChannelMinMaxObserver if training else DepthwiseObserver
    if (constant := getattr(like, "averaging_constant", None)) is not None:
        cls = partial(MovingAveragePerChannelMinMaxObserver, constant)
    observer = cls(ch_axis=-len(shape), **options)
    observer._start_ranges(shape[:1])
    return observer


def per_channel_form(made: nn.Module, shape: tuple[int, ...], training: bool) -> nn.Module:
    """Makes an observer or a fake quantizer per-channel. `shape` is `[channels, 1...]`."""
    observer = _sized(unwrapped(made), shape, training)
    return observer if unwrapped(made) is made else type(made)(lambda: observer)
