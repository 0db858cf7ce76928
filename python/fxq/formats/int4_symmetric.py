"""4-bit weights from -8 to 7, with a bfloat16 scale for each group of inputs and no zero point."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.formats.base import Packed
from fxq.formats.int4 import Int4Format
from fxq.formats.tuning import Tuning, WeightQParams
from fxq.ops import definitions
from fxq.ops.weights import SMALLEST_SCALE

_affine_lookup = Int4Format.lookup  # by a name that TorchScript can resolve


def _eights(scale: Tensor) -> Tensor:
    """The zero points that stored values from 0 to 15 imply. They take no memory."""
    return scale.new_full([1], 8, dtype=torch.uint8).expand_as(scale)


@dataclass(frozen=True)
class SymmetricInt4Format(Int4Format):
    name, is_symmetric = "int4_symmetric", True

    def _covering(self, groups: Tensor, fraction: float) -> WeightQParams:
        """The largest weight is half a step past 7, so clipping costs no more than rounding."""
        scale = (groups.abs().amax(2) * (fraction / 7.5)).clamp(min=SMALLEST_SCALE).bfloat16()
        return WeightQParams(scale, _eights(scale))

    def quantize(self, weight: Tensor, tuning: Tuning, where: str, least: Tensor | None) -> Packed:
        return super().quantize(weight, tuning, where, least)._replace(zero_point=None)

    @staticmethod
    def unpack(packed: Packed, outputs: int) -> tuple[Tensor, Tensor]:
        return Int4Format.unpack(packed._replace(zero_point=_eights(packed.scale)), outputs)

    @staticmethod
    def lookup(
        qdata: Tensor, scale: Tensor, zero_point: Tensor | None, shape: list[int], ids: Tensor
    ) -> Tensor:
        return _affine_lookup(qdata, scale, _eights(scale), shape, ids)

    @staticmethod
    def linear(
        x: Tensor,
        weights: list[Tensor | None],
        shape: list[int],
        group_size: int,
        activation: str,
        debug: bool,
    ) -> Tensor:
        qdata, scale, _, bias = weights
        assert qdata is not None and scale is not None
        if debug:
            return definitions.weight_only_4(
                x, qdata, scale, None, shape, group_size, bias, activation
            )
        return torch.ops.fxq.weight_only_4(
            x, qdata, scale, None, shape, group_size, bias, activation
        )
