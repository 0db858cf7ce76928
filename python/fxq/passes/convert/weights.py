"""Quantizes a layer's weights as the weight table says, and corrects its bias."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxq.capture.copying import check_is_whole
from fxq.errors import CalibrationError
from fxq.formats.base import Packed
from fxq.formats.tuning import Tuning, checksum_of, in_chunks
from fxq.ir.weights import WeightUse
from fxq.nn.quantized.weighted import QuantizedWeight
from fxq.ops.paging import Keep, is_mapped, release
from fxq.ops.weights import for_outputs, least_scale_for_bias, per_input


def check_finite(tensors: Iterable[Tensor | None], where: str) -> None:
    for tensor in (tensor for tensor in tensors if tensor is not None):
        # The extremes tell, and take no memory.
        if not all(end.isfinite() for end in torch.aminmax(tensor)):
            raise CalibrationError(f"The weight or bias of {where} has NaN or infinite values.")
        release([tensor])


def check_convertible(model: nn.Module) -> None:
    """Raises now what rounding this model's layers would raise halfway."""
    for path, module in model.named_modules():
        parameters = list(module.parameters(recurse=False))
        for parameter in parameters:
            check_is_whole(parameter)
        if any(parameter.dim() > 1 for parameter in parameters):
            floats = (p for p in parameters if p.is_floating_point() and p.numel())
            check_finite(floats, repr(path))


def _mean_error(weight: Tensor, rounded: QuantizedWeight, input_mean: Tensor) -> Tensor:
    """What rounding has taken from each output, on average."""
    tuning, outputs = Tuning(rounded.smoothing, rounded.gain), len(weight)

    def of(at: slice) -> list[Tensor]:
        lost = tuning.amplified(tuning.smoothed(weight, at), at) - rounded.format.dequantize(
            rounded.packed, rounded.shape, at
        )
        if rounded.smoothing is not None:
            lost *= per_input(rounded.smoothing, weight, at)
        return [(lost.flatten(1) * for_outputs(input_mean, outputs, at)).sum(1)]

    return in_chunks(weight, of)[0]


def rounded_weights(
    weight: Tensor,
    bias: Tensor | None,
    use: WeightUse,
    where: str,
    input_scale: Tensor | None = None,
) -> QuantizedWeight:
    """Quantizes a weight, whose outputs come first. With `input_scale`, the bias must fit int32."""
    dtype, weight, tuning = weight.dtype, weight.detach().cpu(), use.tuning or Tuning()
    weight = weight.float() if dtype == torch.float64 else weight
    bias = None if bias is None else bias.detach().to("cpu", torch.float32, copy=True).contiguous()
    check_finite((weight, bias), where)
    if tuning.checksum is not None and tuning.checksum != checksum_of(weight):
        raise CalibrationError(
            f"The weight of {where} has changed since search_ranges or compensate. Prepare the "
            "model again, and load or edit its weights before those passes."
        )
    bias, least = None if bias is None else tuning.amplified(bias), None
    if bias is not None and input_scale is not None:
        # A correction moves the bias by under a hundredth of its limit.
        least = least_scale_for_bias(bias, input_scale) * (1 if use.input_mean is None else 1.01)
    packed = use.format.quantize(weight, tuning, where, least)
    if tuning.qdata is not None and is_mapped(tuning.qdata) and packed.qdata.equal(tuning.qdata):
        packed = packed._replace(qdata=tuning.qdata)  # which spares the disk a copy
    # Copies, since tools that save shared tensors once would load a layer without them.
    factors = [None if t is None else t.clone() for t in (tuning.smoothing, tuning.gain)]
    rounded = QuantizedWeight(use.format, dtype, tuple(weight.shape), packed, bias, *factors)
    if use.input_mean is not None:
        correction = _mean_error(weight, rounded, use.input_mean)
        rounded = replace(rounded, bias=correction if bias is None else bias + correction)
    release([weight, *tuning.as_tensors().values()])
    return rounded


class StoredWeights:
    """Gives all the users of a float weight one set of tensors, where they came out equal.

    `keep` says where those are to stay.
    """

    def __init__(self, keep: Keep = list) -> None:
        self._keep, self._known = keep, defaultdict[int, list[QuantizedWeight]](list)

    def of(self, source: Tensor | None, rounded: QuantizedWeight) -> QuantizedWeight:
        alike = [] if source is None else self._known[source.data_ptr()]
        for known in alike:
            pairs = (
                (a, b) for a, b in zip(known.packed, rounded.packed, strict=True) if a is not None
            )
            if known.format.layout == rounded.format.layout and all(torch.equal(*p) for p in pairs):  # type: ignore[arg-type]
                release(known.packed)
                return replace(rounded, packed=known.packed)
        release(kept := self._keep([part for part in rounded.packed if part is not None]))
        alike.append(rounded := replace(rounded, packed=Packed(*kept)))
        return rounded
