"""The interface of a weight format. No other package knows how a format stores its weights."""

import abc
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fxq.formats.tuning import Tuning, WeightQParams
from fxq.stored import Stored

FORMATS: dict[str, type["WeightFormat"]] = {}


class Packed(NamedTuple):
    """A weight's tensors, as its kernel reads them."""

    qdata: Tensor
    scale: Tensor
    zero_point: Tensor | None = None


class Bounds(NamedTuple):
    """For each weight, the size of its step, and the fewest and the most steps from zero."""

    step: Tensor
    low: Tensor
    high: Tensor


class WeightFormat(Stored, abc.ABC):
    """Chooses qparams, rounds, packs and multiplies. `rows` are some float32 outputs."""

    name: ClassVar[str]  # in qconfigs and files
    bits: ClassVar[int]
    panel: ClassVar[int] = 1  # how many outputs are packed together
    is_symmetric: ClassVar[bool] = True
    group_size: int = 0  # how many inputs share a scale; zero for all

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        FORMATS.setdefault(cls.name, cls)  # a subclass that inherits its name replaces nothing

    @property
    def layout(self) -> tuple[str, int]:
        """What two formats must have in common to share a weight's storage."""
        return self.name, self.group_size

    def is_per_channel(self, where: str) -> bool:
        """Whether no two outputs share a scale."""
        return True

    @abc.abstractmethod
    def choose_qparams(self, rows: Tensor, where: str) -> WeightQParams:
        """The qparams that cover `rows`. `where` names the layer in errors."""

    @abc.abstractmethod
    def narrowed(self, rows: Tensor, plain: WeightQParams, fraction: float) -> WeightQParams:
        """The qparams that cover this fraction of each range of `plain`."""

    @abc.abstractmethod
    def fake_quantize(self, rows: Tensor, qparams: WeightQParams) -> Tensor:
        """Rounds to nearest, and dequantizes."""

    @abc.abstractmethod
    def bounds(self, rows: Tensor, qparams: WeightQParams) -> Bounds:
        """The values among which GPTQ may choose."""

    @abc.abstractmethod
    def pack(self, steps: Tensor, qparams: WeightQParams) -> Tensor:
        """The `qdata` of weights that are given as whole numbers of steps from zero."""

    @abc.abstractmethod
    def quantize(self, weight: Tensor, tuning: Tuning, where: str, least: Tensor | None) -> Packed:
        """Rounds a whole weight. `least` are the scales below which an int32 bias overflows."""

    def dequantize(self, packed: Packed, shape: tuple[int, ...], at: slice) -> Tensor:
        return self.lookup(
            *packed, list(shape), torch.arange(shape[0], device=packed.qdata.device)[at]
        )

    @staticmethod
    @abc.abstractmethod
    def unpack(packed: Packed, outputs: int) -> tuple[Tensor, Tensor]:
        """Returns int8 `[outputs, groups, group size]` and its scales, for the QDQ lowering."""

    # The kernels of a weight-only layer. They keep to what TorchScript accepts.

    @staticmethod
    @abc.abstractmethod
    def lookup(
        qdata: Tensor, scale: Tensor, zero_point: Tensor | None, shape: list[int], ids: Tensor
    ) -> Tensor:
        """The float32 weights of these outputs. No others are read."""

    @staticmethod
    @abc.abstractmethod
    def linear(
        x: Tensor,
        weights: list[Tensor | None],
        shape: list[int],
        group_size: int,
        activation: str,
        debug: bool,
    ) -> Tensor:
        """Multiplies. `weights` is a `Packed` and the bias, and `debug` runs the definition."""
