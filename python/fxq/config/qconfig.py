"""How one op is quantized."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fxq.compat.qconfigs import is_from_torch_ao, translate_factory
from fxq.errors import ConfigError, check_choice, check_type
from fxq.observers import FakeQuantize, HistogramObserver, PerChannelMinMaxObserver
from fxq.observers.markers import DynamicRange, GroupRange, WideRange
from fxq.observers.min_max import MinMaxObserver
from fxq.observers.reading import ObserverFactory

_BACKEND_NAMES = ("native", "fbgemm", "qnnpack", "x86", "onednn", "tensorrt")


@dataclass(frozen=True)
class QConfig:
    """Factories for the observers of an op's activations and of its weight."""

    activation: ObserverFactory
    weight: ObserverFactory

    def __post_init__(self) -> None:
        for role, factory in list(vars(self).items()):
            if isinstance(factory, nn.Module) or not callable(factory):
                raise ConfigError(
                    f"QConfig's {role} must make observers, but is {type(factory).__name__}. Pass "
                    "a class, such as MinMaxObserver, or MinMaxObserver.with_args(...)."
                )
            object.__setattr__(self, role, translate_factory(factory))

    # torch.ao's QConfig is a named tuple.
    def __iter__(self) -> Iterator[ObserverFactory]:
        return iter((self.activation, self.weight))

    def _replace(self, **changes: ObserverFactory) -> "QConfig":
        return replace(self, **changes)


_WEIGHT = PerChannelMinMaxObserver.with_args(dtype=torch.int8, qscheme="per_channel_symmetric")
default_qconfig = QConfig(HistogramObserver.with_args(), _WEIGHT)
default_dynamic_qconfig = QConfig(DynamicRange.with_args(), _WEIGHT)
default_qat_qconfig = QConfig(FakeQuantize.with_args(), FakeQuantize.with_args(observer=_WEIGHT))


def _symmetric(qconfig: QConfig) -> QConfig:
    activation: Any = qconfig.activation
    return qconfig._replace(activation=activation.with_args(qscheme="per_tensor_symmetric"))


def get_default_qconfig(backend: str = "native", version: int = 0) -> QConfig:
    """The default for static quantization. Only TensorRT's differs: its ranges are symmetric."""
    check_choice("backend", backend, _BACKEND_NAMES)
    return _symmetric(default_qconfig) if backend == "tensorrt" else default_qconfig


def get_default_qat_qconfig(backend: str = "native", version: int = 1) -> QConfig:
    """The default for quantization-aware training, likewise."""
    check_choice("backend", backend, _BACKEND_NAMES)
    return _symmetric(default_qat_qconfig) if backend == "tensorrt" else default_qat_qconfig


def get_weight_only_qconfig(
    weight_bits: int = 8, group_size: int = 32, *, symmetric: bool = False
) -> QConfig:
    """A qconfig for linear layers and embeddings. Activations keep 16 bits, uncalibrated.

    8-bit weights have a scale for each output, and 4-bit ones for each `group_size` inputs of it.
    Those have a zero point too, unless they are `symmetric`, as 8-bit weights always are.
    """
    if weight_bits not in (4, 8):
        raise ConfigError(f"weight_bits must be 8 or 4, not {weight_bits!r}.")
    groups = GroupRange.with_args(group_size=group_size)
    groups = groups.with_args(format="int4_symmetric") if symmetric else groups
    groups()  # checks the size
    return QConfig(WideRange.with_args(), _WEIGHT if weight_bits == 8 else groups)


def as_qconfig(value: Any) -> QConfig | None:
    if is_from_torch_ao(type(value)) and hasattr(value, "activation"):
        return QConfig(value.activation, value.weight)
    check_type("A qconfig", value, (QConfig, type(None)), "a QConfig or None")
    return value


# The names that PyTorch's tutorials import.
default_observer = MinMaxObserver.with_args()
default_weight_observer = MinMaxObserver.with_args(dtype=torch.int8, qscheme="per_tensor_symmetric")
default_fake_quant = default_qat_qconfig.activation
float_qparams_weight_only_qconfig = get_weight_only_qconfig()
