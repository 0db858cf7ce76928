"""Fake quantization of weights and biases, for quantization-aware training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning, WeightQParams
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.learnable import ratio_of
from fxq.observers.min_max import is_stock_min_max
from fxq.observers.reading import weight_observer
from fxq.observers.recomputing import Memory, is_recomputing, now, recall, remember
from fxq.observers.switches import Rounding
from fxq.ops.clipping import best_fraction
from fxq.ops.definitions import input_scales
from fxq.ops.neutral.ranges import QParamsRule
from fxq.ops.weights import SMALLEST_SCALE, per_output, swap_channels

NormArguments = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float, bool]  # of a `Norm`


def round_like(x: Tensor, quantizer: FakeQuantize) -> Tensor:
    """Rounds with the qparams that `quantizer` has just used. The values are within its range."""
    return torch.ops.fxq.fake_quantize.default(
        x, quantizer.latest_qparams(), None, None, "none", False
    )[0]


class Norm(NamedTuple):
    """The batch norm after a layer, which convert will fold into it."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    training: bool

    def gain(self) -> Tensor:
        gain = (self.variance.float() + self.eps).rsqrt()
        return gain if self.weight is None else gain * self.weight.detach().float()

    def folded_bias(self, bias: Tensor | None, gain: Tensor) -> Tensor:
        shift = (-self.mean.float() if bias is None else bias.float() - self.mean) * gain
        return shift if self.bias is None else shift + self.bias


class FakeQuantizeWeight(Rounding):
    """Rounds a layer's weight and bias as convert would at this moment.

    The weight is not scaled by the norm that follows, which so goes on using batch statistics.
    Gradients pass straight through, except where a learned scale clips.
    """

    log_ratio: nn.Parameter | None

    def __init__(
        self, format: Int8Format, transposed_groups: int | None, like: Tensor, where: str
    ) -> None:
        """Takes the limits of `format`. `like` has the shape of the stored weight."""
        super().__init__()
        self.pair_limit, self.transposed_groups = format.pair_limit, transposed_groups
        chosen = format.observe(self._swapped(like).float().cpu(), where)
        self.limit, self.per_channel = chosen.limit, chosen.per_channel
        observer = weight_observer(format.observer)
        self.own_observer = None if is_stock_min_max(observer) else format.observer
        self.least_scale = observer.eps if is_stock_min_max(observer) else SMALLEST_SCALE
        self.register_parameter("log_ratio", None)
        self._gains: Memory = []

    def learn_scale(self, weight: Tensor, norm: NormArguments | None) -> None:
        """Adds a learned ratio to the scale that covers the weight, starting at the best one."""
        rows = self._swapped(weight).flatten(1).float()
        if not self.per_channel:
            rows = (rows if norm is None else rows * Norm(*norm).gain()[:, None]).reshape(1, -1)
        rule = QParamsRule(-self.limit, self.limit, True, SMALLEST_SCALE)
        self.log_ratio = nn.Parameter(best_fraction(rows, 0, rule).log().nan_to_num(0))

    def _swapped(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.transposed_groups) if self.transposed_groups else weight

    def _observed_scale(self, weight: Tensor, gain: Tensor | None) -> Tensor | None:
        """The user's observer sees the folded weight, as it would in post-training quantization."""
        if self.own_observer is None:
            return None
        gain = weight.new_ones(len(weight), dtype=torch.float32) if gain is None else gain
        observer: Any = weight_observer(self.own_observer).to(weight.device)
        observer(weight * per_output(gain, weight))
        scale = torch.as_tensor(observer.calculate_qparams()[0]).to(gain).reshape(-1)
        # It saw nothing of a row whose gain is zero, but the norm needs that row to learn.
        return (
            (scale / gain.abs())
            .where(gain != 0, weight.flatten(1).abs().amax(1) / self.limit)
            .float()
        )

    def _rounded(
        self, weight: Tensor, gain: Tensor | None, enabled: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rounded weight, the step of each of its rows, and that step after folding."""
        ratio = None if self.log_ratio is None else ratio_of(self.log_ratio)
        given = (gain, self._observed_scale(weight.detach(), gain), ratio, enabled)
        rule = (self.limit, self.pair_limit, self.per_channel, self.least_scale)
        qparams, folded = torch.ops.fxq.weight_qparams.default(weight, *given, *rule)
        return (
            torch.ops.fxq.fake_quantize.default(weight, qparams, ratio, 0, "none", False)[0],
            qparams,
            folded,
        )

    def _gain(self, norm: Norm) -> Tensor:
        """Returns the norm's gain. Under checkpointing, it reuses the first forward's."""
        gain = recall(self._gains) if is_recomputing() else None
        if gain is None:
            remember(self._gains, gain := norm.gain(), now())
        return gain

    def trained(self, weight: Tensor, norm: NormArguments | None) -> Tuning:
        """The weight as training rounds it, with the outputs first and any norm folded in."""
        gain = None if norm is None else Norm(*norm).gain()
        on = torch.ones_like(self.fake_quant_enabled)
        rounded, qparams, scale = self._rounded(self._swapped(weight).float(), gain, on)
        step = (
            qparams[:, 0]
            if gain is None
            else qparams[:, 0].copysign(gain).where(gain != 0, torch.inf)
        )
        qdata = (rounded / per_output(step, rounded)).round().to(torch.int8)
        return Tuning(qparams=WeightQParams(scale, None, self.limit, self.per_channel), qdata=qdata)

    def forward(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: NormArguments | None = None,
        source: FakeQuantize | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and the bias. With `source`, the input's quantizer, that is int32."""
        self.follow(weight)
        after = None if norm is None else Norm(*norm)
        # There is no bias to round if the layer has none, or if batch statistics cancel it.
        if (after is None and bias is None) or (after is not None and after.training):
            source = None
        # Otherwise each row has the same integers with the gain as without.
        needs_gain = not self.per_channel or self.own_observer or self.least_scale > SMALLEST_SCALE
        gain = self._gain(after) if after and (needs_gain or source is not None) else None
        rounded, qparams, scale = self._rounded(
            self._swapped(weight), gain, self.fake_quant_enabled
        )
        if self.first_ranges is not None and not torch.compiler.is_compiling():
            self.first_ranges.start_on_backward_of(rounded)
        if source is not None:
            with torch.no_grad():
                whole = after.folded_bias(bias, gain) if after and gain is not None else bias
                input_scale = input_scales(source.latest_qparams().t(), len(scale))
                steps = torch.div(whole, input_scale * scale)  # type: ignore[arg-type]
                error = (steps.round() - steps).nan_to_num(0) * (input_scale * qparams[:, 0])
                error = (error if gain is None else error * gain.sign()).to(weight.dtype)
            bias = error if bias is None else bias + error
        return self._swapped(rounded), bias
