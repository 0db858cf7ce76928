"""4-bit weights, with a bfloat16 scale and a zero point for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.formats.base import Bounds, Packed, WeightFormat
from fxq.formats.tuning import Tuning, WeightQParams, in_chunks
from fxq.ops import definitions, int4
from fxq.ops.weights import SMALLEST_SCALE, in_groups


@dataclass(frozen=True)
class Int4Format(WeightFormat):
    name, bits, panel, is_symmetric = "int4", 4, int4.PANEL, False
    group_size: int = 32

    def _covering(self, groups: Tensor, fraction: float) -> WeightQParams:
        """Covers the middle `fraction` of each group's range. Zero is exact."""
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        step = high / 15 - low / 15
        scale = (step * fraction).clamp(min=SMALLEST_SCALE).bfloat16()
        start = low + step * (7.5 * (1 - fraction))
        return WeightQParams(scale, (-start / scale).round().clamp(0, 15).byte())

    def _round(self, rows: Tensor, qparams: WeightQParams) -> Tensor:
        """Rounds to values from 0 to 15, which it returns as floats, in groups."""
        scale, zero_point = _by_group(qparams)
        return (in_groups(rows, self.group_size) / scale).round_().add_(zero_point).clamp_(0, 15)

    def choose_qparams(self, rows: Tensor, where: str) -> WeightQParams:
        return self._covering(in_groups(rows, self.group_size), 1.0)

    def narrowed(self, rows: Tensor, plain: WeightQParams, fraction: float) -> WeightQParams:
        return self._covering(in_groups(rows, self.group_size), fraction)

    def fake_quantize(self, rows: Tensor, qparams: WeightQParams) -> Tensor:
        scale, zero_point = _by_group(qparams)
        return self._round(rows, qparams).sub_(zero_point).mul_(scale).flatten(1)[:, : rows.size(1)]

    def bounds(self, rows: Tensor, qparams: WeightQParams) -> Bounds:
        scale, zero_point = _by_group(qparams)
        parts = (scale, -zero_point, 15 - zero_point)
        each = (part.expand(-1, -1, self.group_size).flatten(1) for part in parts)
        return Bounds(*(values[:, : rows.size(1)] for values in each))

    def pack(self, steps: Tensor, qparams: WeightQParams) -> Tensor:
        groups = in_groups(steps, self.group_size)
        return int4.pack((groups + _by_group(qparams)[1]).contiguous())

    def quantize(self, weight: Tensor, tuning: Tuning, where: str, least: Tensor | None) -> Packed:
        given, qdata = tuning.qparams, tuning.qdata
        if given and qdata is not None:
            return Packed(qdata, *_by_panel(given))

        def of(at: slice) -> list[Tensor]:
            rows = tuning.smoothed(weight, at)
            qparams = given.of_outputs(at) if given else self.choose_qparams(rows, where)
            return [int4.pack(self._round(rows, qparams)), *_by_panel(qparams)]

        return Packed(*in_chunks(weight, of, self.panel))

    @staticmethod
    def unpack(packed: Packed, outputs: int) -> tuple[Tensor, Tensor]:
        qdata, scale, zero_point = (int4.by_output(p, outputs) for p in packed if p is not None)
        return int4.centred_qdata(qdata, zero_point), scale.float()

    @staticmethod
    def lookup(
        qdata: Tensor, scale: Tensor, zero_point: Tensor | None, shape: list[int], ids: Tensor
    ) -> Tensor:
        assert zero_point is not None
        # This raises for an id out of range, which might otherwise land in the padding.
        flat = ids.flatten()
        flat = flat + flat.new_zeros(1).expand(shape[0]).index_select(0, flat)
        rows = int4.dequantize_rows(qdata, scale, zero_point, flat, shape[1])
        return rows.reshape(list(ids.shape) + shape[1:]).contiguous()

    @staticmethod
    def linear(
        x: Tensor,
        weights: list[Tensor | None],
        shape: list[int],
        group_size: int,
        activation: str,
        debug: bool,
    ) -> Tensor:
        qdata, scale, zero_point, bias = weights
        assert qdata is not None and scale is not None and zero_point is not None
        arguments = (x, qdata, scale, zero_point, shape, group_size, bias, activation)
        if debug:
            return definitions.weight_only_4(*arguments)
        return torch.ops.fxq.weight_only_4(*arguments)


def _by_group(qparams: WeightQParams) -> tuple[Tensor, Tensor]:
    """The scales and zero points as floats that broadcast against groups."""
    assert qparams.zero_point is not None
    return qparams.scale.float().unsqueeze(2), qparams.zero_point.float().unsqueeze(2)


def _by_panel(qparams: WeightQParams) -> list[Tensor]:
    return [int4.by_panel(part) for part in (qparams.scale, qparams.zero_point) if part is not None]
