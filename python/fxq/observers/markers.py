"""Markers, which take an observer's place in a qconfig where no calibration is needed."""

from typing import Any, ClassVar

from torch import Tensor

from fxq.errors import ConfigError
from fxq.observers.base import ObserverBase
from fxq.ops.int4 import LARGEST_GROUP, WORD


class _Marker(ObserverBase):
    _WHY_NO_SCALE: ClassVar[str]

    def forward(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise ConfigError(self._WHY_NO_SCALE)


class DynamicRange(_Marker):
    """Asks for dynamic quantization: 8-bit qparams per token, chosen at run time."""

    _WHY_NO_SCALE = "Dynamic quantization has no fixed scale: each row gets its own."


class WideRange(_Marker):
    """The activations of a weight-only layer, which keep 16 bits."""

    _WHY_NO_SCALE = "A weight-only layer's activations have no fixed scale."


class GroupRange(_Marker):
    """Names a weight format that has qparams for each group of inputs."""

    _WHY_NO_SCALE = "4-bit groups only work with the activation of get_weight_only_qconfig()."

    def __init__(self, group_size: int = 32, format: str = "int4", **arguments: Any) -> None:
        super().__init__(**arguments)
        if type(group_size) is not int or group_size not in range(WORD, LARGEST_GROUP + 1, WORD):
            raise ConfigError(
                f"group_size is {group_size!r}. Use a multiple of {WORD}, up to {LARGEST_GROUP}."
            )
        self.group_size, self.format = group_size, format
