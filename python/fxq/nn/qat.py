"""Fake quantization of weights and biases, for quantization-aware training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fxq._torch import Function, buffers_of, parameters_of, version_of
from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning, WeightQParams
from fxq.ir.weights import WeightUse
from fxq.nn.weight_bank import WeightBank, rounded_alone
from fxq.observers.fake_quantize import FakeQuantize
from fxq.observers.learnable import ratio_of
from fxq.observers.min_max import is_stock_min_max
from fxq.observers.reading import ObserverFactory, weight_observer
from fxq.observers.recomputing import Memory, is_recomputing, now, recall, remember
from fxq.observers.switches import Rounding
from fxq.ops.clipping import best_fraction
from fxq.ops.definitions import input_scales
from fxq.ops.neutral.ranges import QParamsRule
from fxq.ops.weight_calls import Role
from fxq.ops.weights import SMALLEST_SCALE, per_input, per_output, swap_channels

NormArguments = tuple[Tensor, Tensor, Tensor | None, Tensor | None, float, bool]  # of a `Norm`
_FINE = 63  # the limit of 7-bit weights


def round_like(x: Tensor, quantizer: FakeQuantize) -> Tensor:
    """Rounds with the qparams that `quantizer` has just used. The values are within its range."""
    return torch.ops.fxq.fake_quantize.default(
        x, quantizer.latest_qparams(), None, None, "none", False
    )[0]


def round_input(x: Tensor, quantizer: "FakeQuantizeWeight", expert: Tensor | int = 0) -> Tensor:
    """Rounds each token as the dynamic layer will. `expert` has one number, or one for each."""
    quantizer.follow(x)
    tables, op = buffers_of(quantizer), torch.ops.fxq.round_per_token.default
    rule, smoothing = (
        (tables["fake_quant_enabled"], quantizer.row_quant_max),
        tables.get("smoothing"),
    )
    if smoothing is None or isinstance(expert, int):
        return op(x, None if smoothing is None else smoothing.view(-1, x.size(-1))[expert], *rule)
    factors = smoothing.view(-1, x.size(-1))[expert]
    return (op(x * factors, None, *rule) / factors).to(x.dtype)


def round_items(x: Tensor, quantizer: "FakeQuantizeWeight") -> Tensor:
    """Rounds each item of a batch as a conv will that Python code calls."""
    quantizer.follow(x)
    smoothing = buffers_of(quantizer).get("smoothing")
    factors = None if smoothing is None else smoothing.view(-1, *[1] * (x.dim() - 2))
    rows = (x if factors is None else x * factors).flatten(1)
    y = torch.ops.fxq.round_per_token.default(rows, None, quantizer.fake_quant_enabled, 255)
    return y.view_as(x) if factors is None else (y.view_as(x) / factors).to(x.dtype)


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

    # What post-training quantization has chosen: the fields of a `Held`, and equalization's gain.
    OPTIONAL = ("held_scale", "held_zero_point", "smoothing", "output_gain")
    log_ratio: nn.Parameter | None
    limit, per_channel, pair_limit, least_scale = 127, True, False, SMALLEST_SCALE
    own_observer: ObserverFactory | None = None
    group_size, symmetric, is_stack, row_quant_max = 0, False, False, 255
    bank: WeightBank | None = None
    number = 0  # in the bank
    may_be_early = True  # whether it can be rounded before its layer runs
    adapter: Callable[[Tensor], Tensor] | None = None  # merges what is trained beside the weight

    def __init__(
        self, use: WeightUse, transposed_groups: int | None, like: Tensor, where: str
    ) -> None:
        """`like` has the shape of the stored weight."""
        super().__init__()
        self.transposed_groups, self.row_quant_max = transposed_groups, use.row_quant_max
        self.is_stack = use.role is Role.LINEAR and like.dim() == 3
        self.register_parameter("log_ratio", None)
        self._gains: Memory = []
        if not isinstance(format := use.format, Int8Format):
            self.group_size, self.symmetric = format.group_size, format.is_symmetric
            return
        observer = weight_observer(format.observer)
        rows = self.rows_of(like)
        chosen = format.observe(
            (rows[:2] if is_stock_min_max(observer) else rows).float().cpu(), where
        )
        self.limit, self.per_channel = chosen.limit, chosen.per_channel
        self.pair_limit = format.pair_limit
        self.own_observer = None if is_stock_min_max(observer) else format.observer
        self.least_scale = observer.eps if is_stock_min_max(observer) else SMALLEST_SCALE

    @property
    def needs_gain(self) -> bool:
        """Otherwise each row has the same integers with a norm's gain as without."""
        return not self.per_channel or bool(self.own_observer) or self.least_scale > SMALLEST_SCALE

    @property
    def follows_its_rule(self) -> bool:
        """Whether its scales depend on nothing but each row of the weight."""
        return not self.needs_gain and parameters_of(self)["log_ratio"] is None

    def add_arguments(
        self, weight: Tensor, switches: list[Tensor], held: list[Tensor | None], rules: list[int]
    ) -> None:
        """Adds its own to those of `round_weights`."""
        self.follow(weight)
        find = buffers_of(self).get
        switches.append(buffers_of(self)["fake_quant_enabled"])
        held += find("held_scale"), find("held_zero_point"), find("smoothing")
        # The fields of a `WeightRule`
        rules += self.limit, int(self.pair_limit), self.group_size, int(self.symmetric)
        rules += int(self.is_stack), self.transposed_groups or 0

    def learn_scale(self, weight: Tensor, norm: NormArguments | None) -> None:
        """Adds a learned ratio to the scale that covers the weight, starting at the best one."""
        rows = self.rows_of(weight).flatten(1).float()
        if not self.per_channel:
            rows = (rows if norm is None else rows * Norm(*norm).gain()[:, None]).reshape(1, -1)
        rule = QParamsRule(-self.limit, self.limit, True, SMALLEST_SCALE)
        self.log_ratio = nn.Parameter(best_fraction(rows, 0, rule).log().nan_to_num(0))

    def rows_of(self, weight: Tensor) -> Tensor:
        """The weight with its outputs first, and any experts one after another."""
        if self.is_stack:
            return (weight.mT if self.transposed_groups else weight).flatten(0, 1)
        return swap_channels(weight, self.transposed_groups) if self.transposed_groups else weight

    def stored_like(self, weight: Tensor, rows: Tensor) -> Tensor:
        if not self.is_stack:
            return self.rows_of(rows)  # the swap is its own inverse
        stack = rows.unflatten(0, (len(weight), -1))
        return stack.mT if self.transposed_groups else stack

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
        self, rows: Tensor, gain: Tensor | None, enabled: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rounded rows, the step of each, and that step after folding."""
        ratio = None if self.log_ratio is None else ratio_of(self.log_ratio)
        scale = buffers_of(self).get("held_scale")
        scale = self._observed_scale(rows.detach(), gain) if scale is None else scale
        rule = (self.limit, self.pair_limit, self.per_channel, self.least_scale)
        qparams, folded = torch.ops.fxq.weight_qparams.default(
            rows, gain, scale, ratio, enabled, *rule
        )
        rounded, _ = torch.ops.fxq.fake_quantize.default(rows, qparams, ratio, 0, "none", False)
        return rounded, qparams, folded

    def _gain(self, norm: Norm) -> Tensor:
        """Returns the norm's gain. Under checkpointing, it reuses the first forward's."""
        gain = recall(self._gains) if is_recomputing() else None
        if gain is None:
            remember(self._gains, gain := norm.gain(), now())
        return gain

    def trained(self, weight: Tensor, norm: NormArguments | None) -> Tuning:
        """The weight as training rounds it, with the outputs first and any norm folded in."""
        scale, zero_point, *factors = map(buffers_of(self).get, self.OPTIONAL)
        tuning = Tuning(*factors)
        if self.group_size:  # the format rounds as the op does
            if scale is not None and zero_point is not None:
                tuning.qparams = WeightQParams(scale.bfloat16(), zero_point.round().byte())
            return tuning
        gain = None if norm is None else Norm(*norm).gain()
        rows = tuning.smoothed(self.rows_of(weight), slice(None))
        rounded, qparams, scale = self._rounded(rows, gain, torch.ones(1, device=rows.device))
        step = qparams[:, 0]
        step = step if gain is None else step.copysign(gain).where(gain != 0, torch.inf)
        tuning.qdata = (rounded / per_output(step, rounded)).round_().to(torch.int8)
        per_channel = self.per_channel or tuning.gain is not None
        tuning.qparams = WeightQParams(scale, None, self.limit, per_channel)
        return tuning

    def _with_any_scale(
        self, weight: Tensor, bias: Tensor | None, after: Norm | None, source: FakeQuantize | None
    ) -> tuple[Tensor, Tensor | None]:
        self.follow(weight)
        gain = self._gain(after) if after and (self.needs_gain or source is not None) else None
        rows, smoothing = self.rows_of(weight), buffers_of(self).get("smoothing")
        if smoothing is not None:
            rows = rows.float() / (smoothing := per_input(smoothing, rows, slice(None)))
        rounded, qparams, scale = self._rounded(rows, gain, self.fake_quant_enabled)
        rounded = rounded if smoothing is None else (rounded * smoothing).to(weight.dtype)
        if source is not None:
            with torch.no_grad():
                whole = after.folded_bias(bias, gain) if after and gain is not None else bias
                input_scale = input_scales(source.latest_qparams().t(), len(scale))
                steps = torch.div(whole, input_scale * scale)  # type: ignore[arg-type]
                error = (steps.round() - steps).nan_to_num(0) * (input_scale * qparams[:, 0])
                error = (error if gain is None else error * gain.sign()).to(weight.dtype)
            bias = error if bias is None else bias + error
        return self.stored_like(weight, rounded), bias

    def quickest_forward(self) -> Function:
        bank, number, first = self.bank, self.number, self.first_ranges
        if bank is None or first is None or self.adapter is not None or self.limit < _FINE:
            return self.forward
        ready = bank.ready  # which has no entry once the model's forward has ended

        def forward(weight: Tensor, bias: Tensor | None, norm: Any, source: Any) -> object:
            entry = ready.get(number)
            if entry and (source is None or self.training) and bank.run == -1 and not first.waiting:
                ready[number] = None
                if entry[0] is weight and entry[1] == (version_of(weight), weight.data_ptr()):
                    return entry[2], bias
            return self.forward(weight, bias, norm, source)

        return forward

    def forward(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        norm: NormArguments | None = None,
        source: FakeQuantize | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the weight and the bias. With `source`, the input's quantizer, that is int32."""
        is_eager, rounded = not is_dynamo_compiling(), None
        # There is no bias to round if the layer has none, or if batch statistics cancel it. With
        # fine weights it moves by too little to learn from, and would take ten ops for each layer.
        if (self.training and self.limit >= _FINE) or (norm[-1] if norm else bias is None):
            source = None
        if self.adapter is not None:
            weight = self.adapter(weight)
        if self.bank is not None and is_eager and source is None:
            rounded = self.bank.take(self.number, weight)
        if rounded is None and source is None and self.follows_its_rule:
            rounded = rounded_alone(self, weight)
        if rounded is None:
            rounded, bias = self._with_any_scale(weight, bias, norm and Norm(*norm), source)
        if is_eager and self.first_ranges is not None and self.first_ranges.waiting:
            self.first_ranges.start_on_backward_of(rounded)
        return rounded, bias
