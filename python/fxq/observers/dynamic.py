"""Marks a qconfig as dynamic."""

from torch import Tensor

from fxq.errors import ConfigError
from fxq.observers.base import ObserverBase


class DynamicRange(ObserverBase):
    """Stands for a range for each row, taken at run time. It is never put in a graph."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        raise ConfigError("Dynamic quantization has no fixed scale: each row gets its own.")
