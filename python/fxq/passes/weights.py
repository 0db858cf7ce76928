"""Rounds a layer's weights as its plan says, a few rows at a time so that memory stays flat."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxq.capture.copying import check_is_whole
from fxq.errors import CalibrationError
from fxq.nn.holder import Rounded
from fxq.nn.qat import TrainedWeight
from fxq.observers.reading import weight_range
from fxq.ops.nibbles import PANEL, quantize_groups
from fxq.ops.weights import least_scale_for_bias, per_output, quantize_weight, round_weight
from fxq.passes.plan import WeightPlan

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


def _in_chunks(
    weight: Tensor, round_rows: Callable[[slice], tuple[Tensor, ...]], unit: int = 1
) -> list[Tensor]:
    """Each entry of the results is for `unit` outputs."""
    step = PANEL * max(1, _CHUNK // (PANEL * weight[0].numel()))
    results: list[Tensor] = []
    for start in range(0, len(weight), step):
        parts = round_rows(slice(start, start + step))
        results = results or [p.new_empty(-(-len(weight) // unit), *p.shape[1:]) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start // unit : start // unit + len(part)] = part
    return results


def rounded_weights(
    weight: Tensor,
    bias: Tensor | None,
    plan: WeightPlan,
    where: str,
    trained: TrainedWeight | None = None,
    input_scale: Tensor | None = None,
) -> Rounded:
    """`weight` has its outputs first. `input_scale` is given if the bias becomes an integer."""
    dtype, weight = weight.dtype, weight.detach().cpu()
    weight = weight.float() if dtype == torch.float64 else weight
    bias = None if bias is None else bias.detach().to("cpu", torch.float32, copy=True).contiguous()
    check_finite((weight, bias), where)
    if size := plan.group_size:
        codes, scale, zero = _in_chunks(weight, lambda at: quantize_groups(weight[at], size), PANEL)
        return Rounded(dtype, tuple(weight.shape), codes, scale, bias, zero)
    chosen = trained or weight_range(plan.factory, weight, where)
    scale = chosen.scale
    if trained:
        weight = trained.codes * per_output(scale, weight)
    if bias is not None and input_scale is not None:
        scale = scale.maximum(least_scale_for_bias(bias, input_scale))
    rounding = round_weight if trained else quantize_weight
    rule = (chosen.limit, plan.pair_limit, chosen.per_channel)
    if chosen.per_channel:
        codes, scale = _in_chunks(weight, lambda at: rounding(weight[at], scale[at], *rule))
    else:
        codes, scale = rounding(weight, scale, *rule)
    return Rounded(dtype, tuple(weight.shape), codes, scale, bias)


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
                return replace(known, bias=rounded.bias)
        self._known[source.data_ptr()].append(rounded)
        return rounded
