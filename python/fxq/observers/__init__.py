"""Modules that watch float tensors and choose a scale and a zero point for them."""

from fxq.observers.base import ObserverBase
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.histogram import HistogramObserver
from fxq.observers.learnable import LearnableFakeQuantize
from fxq.observers.min_max import (
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PerChannelMinMaxObserver,
)

__all__ = [
    "FakeQuantize",
    "HistogramObserver",
    "LearnableFakeQuantize",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "ObserverBase",
    "PerChannelMinMaxObserver",
]
