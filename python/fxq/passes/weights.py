"""Rounds a layer's weights as its plan says, a few rows at a time so that memory stays flat."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxq.capture.copying import check_is_whole
from fxq.errors import CalibrationError
from fxq.nn.holder import Rounded
from fxq.nn.qat import TrainedWeight
from fxq.observers.reading import WeightRange, weight_range
from fxq.ops import nibbles
from fxq.ops.nibbles import PANEL
from fxq.ops.weights import (
    for_outputs,
    least_scale_for_bias,
    per_input,
    per_output,
    quantize_weight,
    round_weight,
)
from fxq.passes.plan import WeightPlan
from fxq.passes.tuning import Tuning

_CHUNK = 1 << 19  # weights, whose float32 temporaries then stay in the cache


def check_finite(tensors: Iterable[Tensor | None], where: str) -> None:
    # The extremes tell, and take no memory.
    if not all(end.isfinite() for t in tensors if t is not None for end in torch.aminmax(t)):
        raise CalibrationError(f"The weight or bias of {where} has NaN or infinite values.")


def check_convertible(model: nn.Module) -> None:
    """Raises now what rounding this model's layers would raise halfway."""
    for path, module in model.named_modules():
        parameters = list(module.parameters(recurse=False))
        for parameter in parameters:
            check_is_whole(parameter)
        if any(parameter.dim() > 1 for parameter in parameters):
            floats = (p for p in parameters if p.is_floating_point() and p.numel())
            check_finite(floats, repr(path))


def in_chunks(
    weight: Tensor, compute: Callable[[slice], Sequence[Tensor]], unit: int = 1, size: int = _CHUNK
) -> list[Tensor]:
    """Joins the results for slices of about `size` weights. Each entry is for `unit` outputs."""
    step = PANEL * max(1, size // (PANEL * weight[0].numel()))
    results: list[Tensor] = []
    for start in range(0, len(weight), step):
        parts = compute(slice(start, start + step))
        results = results or [p.new_empty(-(-len(weight) // unit), *p.shape[1:]) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start // unit : start // unit + len(part)] = part
    return results


def checksum_of(weight: Tensor) -> int:
    """Of its values, whatever its layout."""
    (sums,) = in_chunks(weight, lambda at: [weight[at].float().view(torch.int32).flatten(1).sum(1)])
    return int((sums * torch.arange(1, len(sums) + 1)).sum())


def observed_range(weight: Tensor, tuning: Tuning, plan: WeightPlan, where: str) -> WeightRange:
    """What the plan's observer makes of the weight, once that is smoothed and amplified."""
    if tuning.smoothing is None and tuning.gain is None:
        return weight_range(plan.factory, weight, where)

    def of(at: slice) -> WeightRange:
        return weight_range(plan.factory, tuning.amplified(tuning.smoothed(weight, at), at), where)

    first = of(slice(2))
    if not first.per_channel:
        return of(slice(None))
    return WeightRange(in_chunks(weight, lambda at: [of(at).scale])[0], first.limit)


def _in_4_bits(weight: Tensor, tuning: Tuning, size: int) -> list[Tensor]:
    steps: Any = tuning.steps
    if (codes := tuning.chosen_codes()) is not None:
        return [codes, nibbles.by_panel(steps.scale), nibbles.by_panel(steps.zero_point)]

    def round_rows(at: slice) -> tuple[Tensor, ...]:
        given = steps and (steps.scale[at], steps.zero_point[at])
        return nibbles.quantize_groups(tuning.smoothed(weight, at), size, given)

    return in_chunks(weight, round_rows, PANEL)


def _in_8_bits(
    weight: Tensor,
    tuning: Tuning,
    plan: WeightPlan,
    where: str,
    trained: TrainedWeight | None,
    least: Tensor | None,
) -> Sequence[Tensor]:
    codes = trained.codes if trained else tuning.chosen_codes()
    chosen: TrainedWeight | WeightRange
    if tuning.steps:
        chosen = WeightRange(tuning.amplified(tuning.steps.scale), tuning.steps.limit)
    else:
        chosen = trained or observed_range(weight, tuning, plan, where)
    own = chosen.scale.expand(len(weight))
    scale = own if least is None else own.maximum(least)
    rounding = round_weight if trained or tuning.steps else quantize_weight

    def round_rows(at: slice) -> tuple[Tensor, Tensor]:
        if codes is None:
            rows = tuning.amplified(tuning.smoothed(weight, at), at)
        else:
            rows = codes[at] * per_output(own[at], weight)
        return rounding(rows, scale[at], chosen.limit, plan.pair_limit, chosen.per_channel)

    return in_chunks(weight, round_rows) if chosen.per_channel else round_rows(slice(None))


def _mean_error(weight: Tensor, rounded: Rounded, input_mean: Tensor) -> Tensor:
    """What rounding has taken from each output, on average."""
    tuning, outputs = Tuning(rounded.smoothing, rounded.gain), len(weight)

    def of(at: slice) -> list[Tensor]:
        lost = tuning.amplified(tuning.smoothed(weight, at), at) - rounded.rows(at)
        if rounded.smoothing is not None:
            lost *= per_input(rounded.smoothing, weight, at)
        return [(lost.flatten(1) * for_outputs(input_mean, outputs, at)).sum(1)]

    return in_chunks(weight, of)[0]


def rounded_weights(
    weight: Tensor,
    bias: Tensor | None,
    plan: WeightPlan,
    where: str,
    trained: TrainedWeight | None = None,
    input_scale: Tensor | None = None,
) -> Rounded:
    """`weight` has its outputs first. `input_scale` is given if the bias becomes an integer."""
    dtype, weight, tuning = weight.dtype, weight.detach().cpu(), plan.tuning or Tuning()
    weight = weight.float() if dtype == torch.float64 else weight
    bias = None if bias is None else bias.detach().to("cpu", torch.float32, copy=True).contiguous()
    check_finite((weight, bias), where)
    if tuning.steps and tuning.checksum != checksum_of(weight):
        raise CalibrationError(
            f"The weight of {where} has changed since search_ranges or compensate. Prepare the "
            "model again, and load or edit its weights before those passes."
        )
    bias, zero_point, least = None if bias is None else tuning.amplified(bias), None, None
    if bias is not None and input_scale is not None:
        # A correction moves the bias by under a hundredth of its limit.
        least = least_scale_for_bias(bias, input_scale) * (1 if plan.input_mean is None else 1.01)
    if plan.group_size:
        codes, scale, zero_point = _in_4_bits(weight, tuning, plan.group_size)
    else:
        codes, scale = _in_8_bits(weight, tuning, plan, where, trained, least)
    adjustments = (zero_point, tuning.smoothing, tuning.gain)
    rounded = Rounded(dtype, tuple(weight.shape), codes, scale, bias, *adjustments)
    if plan.input_mean is None:
        return rounded
    correction = _mean_error(weight, rounded, plan.input_mean)
    return replace(rounded, bias=correction if bias is None else bias + correction)


class SharedWeights:
    """One set of tensors for all the users of a float weight, where their codes came out equal."""

    def __init__(self) -> None:
        self._known: dict[int, list[Rounded]] = defaultdict(list)

    def of(self, source: Tensor, rounded: Rounded) -> Rounded:
        def parts(r: Rounded) -> list[Tensor]:
            return [r.scale, r.codes, *([] if r.zero_point is None else [r.zero_point])]

        for known in self._known[source.data_ptr()]:
            if known.scale.dtype == rounded.scale.dtype and all(
                map(torch.equal, parts(known), parts(rounded))
            ):
                shared = {n: getattr(known, n) for n in ("codes", "scale", "zero_point")}
                return replace(rounded, **shared)
        self._known[source.data_ptr()].append(rounded)
        return rounded
