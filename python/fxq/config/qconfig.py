"""How one op is quantized."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from fxq.errors import ConfigError, check_choice
from fxq.observers import HistogramObserver, PerChannelMinMaxObserver

ObserverFactory = Callable[[], nn.Module]


@dataclass(frozen=True)
class QConfig:
    """Factories for the observers of an op's activations and of its weight."""

    activation: ObserverFactory
    weight: ObserverFactory

    def __post_init__(self) -> None:
        for role, factory in vars(self).items():
            if isinstance(factory, nn.Module) or not callable(factory):
                raise ConfigError(
                    f"QConfig's {role} must make observers, but is {type(factory).__name__}. Pass "
                    "a class, such as MinMaxObserver, or MinMaxObserver.with_args(...)."
                )


default_qconfig = QConfig(
    activation=HistogramObserver.with_args(),
    weight=PerChannelMinMaxObserver.with_args(dtype=torch.int8, qscheme="per_channel_symmetric"),
)


def get_default_qconfig(backend: str = "native") -> QConfig:
    """The default for static quantization. It is the same for every engine."""
    check_choice("backend", backend, ("native", "fbgemm"))
    return default_qconfig
