"""Symmetric int8 weights, with a scale for each output or one for all."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxq.errors import ConfigError
from fxq.formats.base import Bounds, Packed, WeightFormat
from fxq.formats.tuning import Tuning, WeightQParams, in_chunks
from fxq.observers.base import RangeObserver
from fxq.observers.reading import ObserverFactory, checked_qparams, weight_observer
from fxq.ops import definitions
from fxq.ops.dtypes import quant_range
from fxq.ops.weights import (
    PAIR_LIMIT,
    SMALLEST_SCALE,
    as_pairs,
    from_pairs,
    least_scale_for_pairs,
    per_output,
    quantize_weight,
    round_weight,
)


@dataclass(frozen=True)
class Int8Format(WeightFormat):
    """The format of every static and dynamic layer, and of 8-bit weight-only ones."""

    name, bits = "int8", 8
    observer: ObserverFactory  # chooses the scales
    pair_limit: bool = False

    def observe(self, weight: Tensor, where: str) -> WeightQParams:
        """The observer's scales, before the pair limit."""
        observer = weight_observer(self.observer).to(weight.device)
        # fxq's own read any dtype where it lies, which spares a large weight a copy.
        observer(weight if isinstance(observer, RangeObserver) else weight.float())
        scale, zero_point = checked_qparams(observer, f"the weight of {where}")
        _, low, high = quant_range(observer)
        middle = (low + high + 1) // 2
        is_symmetric = ((zero_point == 0) | (zero_point == middle)).all()
        if len(scale) not in (1, len(weight)) or not is_symmetric:
            raise ConfigError(
                f"The weight observer of {where} must be symmetric, and along axis 0."
            )
        # An all-zero channel's placeholder scale would round its bias away.
        dims, scale = list(range(len(scale) > 1, weight.dim())), scale.to(weight.device)
        scale = scale.where((weight.amin(dims) != 0) | (weight.amax(dims) != 0), SMALLEST_SCALE)
        return WeightQParams(scale, None, max(1, high - middle), len(scale) > 1)

    def is_per_channel(self, where: str) -> bool:
        return self.observe(torch.ones(2, 1), where).per_channel

    def choose_qparams(self, rows: Tensor, where: str) -> WeightQParams:
        chosen = self.observe(rows, where)
        scale = chosen.scale.expand(len(rows))
        if self.pair_limit:
            scale = scale.maximum(least_scale_for_pairs(as_pairs(rows)))
        scale = scale if chosen.per_channel else scale.max().expand_as(scale)
        return WeightQParams(scale, None, chosen.limit)

    def narrowed(self, rows: Tensor, plain: WeightQParams, fraction: float) -> WeightQParams:
        return replace(plain, scale=plain.scale * fraction)

    def fake_quantize(self, rows: Tensor, qparams: WeightQParams) -> Tensor:
        qdata, scale = round_weight(rows, qparams.scale, qparams.limit, self.pair_limit)
        return qdata * per_output(scale, qdata)

    def bounds(self, rows: Tensor, qparams: WeightQParams) -> Bounds:
        step, limit = per_output(qparams.scale.clamp(min=SMALLEST_SCALE), rows), qparams.limit
        if not self.pair_limit:
            return Bounds(
                step.expand_as(rows), *(torch.full_like(rows, n) for n in (-limit, limit))
            )
        # The two of a pair share what is left under the limit, so that it holds whatever each gets.
        pairs = as_pairs((rows / step).clamp(-limit, limit))
        lead = ((pairs[..., 0] - pairs[..., 1]) / 2).round()
        middle = from_pairs(torch.stack([lead, -lead], -1), rows)
        ends = ((middle + sign * PAIR_LIMIT // 2).clamp(-limit, limit) for sign in (-1, 1))
        return Bounds(step.expand_as(rows), *ends)

    def pack(self, steps: Tensor, qparams: WeightQParams) -> Tensor:
        return steps.to(torch.int8)

    def _qparams_after(self, tuning: Tuning, weight: Tensor, where: str) -> WeightQParams:
        if tuning.qparams:
            return replace(tuning.qparams, scale=tuning.amplified(tuning.qparams.scale))
        if tuning.smoothing is None and tuning.gain is None:
            return self.observe(weight, where)

        def of(at: slice) -> WeightQParams:
            return self.observe(tuning.amplified(tuning.smoothed(weight, at), at), where)

        if not (first := of(slice(2))).per_channel:
            return of(slice(None))
        return replace(first, scale=in_chunks(weight, lambda at: [of(at).scale])[0])

    def quantize(self, weight: Tensor, tuning: Tuning, where: str, least: Tensor | None) -> Packed:
        qdata, chosen = tuning.qdata, self._qparams_after(tuning, weight, where)
        own = chosen.scale.expand(len(weight))
        scale = own if least is None else own.maximum(least)
        rounding = round_weight if tuning.qparams else quantize_weight

        def of(at: slice) -> tuple[Tensor, Tensor]:
            if qdata is None:
                rows = tuning.amplified(tuning.smoothed(weight, at), at)
            else:
                rows = qdata[at] * per_output(own[at], weight)
            return rounding(rows, scale[at], chosen.limit, self.pair_limit, chosen.per_channel)

        return Packed(*(in_chunks(weight, of) if chosen.per_channel else of(slice(None))))

    def dequantize(self, packed: Packed, shape: tuple[int, ...], at: slice) -> Tensor:
        return packed.qdata[at] * per_output(packed.scale[at], packed.qdata)

    @staticmethod
    def unpack(packed: Packed, outputs: int) -> tuple[Tensor, Tensor]:
        return packed.qdata.flatten(1).unsqueeze(1), packed.scale.unsqueeze(1)

    @staticmethod
    def lookup(
        qdata: Tensor, scale: Tensor, zero_point: Tensor | None, shape: list[int], ids: Tensor
    ) -> Tensor:
        return definitions.embedding(ids, qdata, scale)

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
            return definitions.weight_only_8(x, qdata, scale, bias, activation)
        return torch.ops.fxq.weight_only_8(x, qdata, scale, bias, activation)
