"""What the accuracy techniques, or training, have chosen for one weight. Convert applies it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from fxq.ops import int4
from fxq.ops.paging import is_mapped
from fxq.ops.weights import per_input, per_output
from fxq.stored import Stored

_CHUNK = 1 << 19  # weights, whose float32 temporaries then stay in the cache
_ON_A_DEVICE = 64  # times as many, since there each launch costs more than its work


@dataclass(frozen=True)
class WeightQParams(Stored):
    """A scale for each output, or for each of its groups, with zero points if they are affine."""

    scale: Tensor
    zero_point: Tensor | None = None
    limit: int = 127  # int8 values lie within -limit..limit
    per_channel: bool = True  # or else all outputs share one scale

    def of_outputs(self, at: slice) -> Self:
        zero_point = None if self.zero_point is None else self.zero_point[at]
        return replace(self, scale=self.scale[at], zero_point=zero_point)


@dataclass(eq=False)
class Tuning(Stored):
    """The uses that round a weight alike share one. `qparams` and `qdata` exclude `gain`."""

    smoothing: Tensor | None = None  # multiplies each input channel, and so divides the weight
    gain: Tensor | None = None  # multiplies each output channel
    qparams: WeightQParams | None = None
    checksum: int | None = None  # of the weight that `qparams` were searched for
    qdata: Tensor | None = None  # on `qparams`, and packed as a layer stores it

    def smoothed(self, weight: Tensor, at: slice) -> Tensor:
        """Returns these outputs of the weight in float32, divided by the smoothing."""
        rows = weight[at].float()
        return rows if self.smoothing is None else rows / per_input(self.smoothing, weight, at)

    def amplified(self, values: Tensor, at: slice = slice(None)) -> Tensor:
        return values if self.gain is None else values * per_output(self.gain[at], values)

    def split(self, outputs: int, inputs: int, count: int) -> dict[int, "Tuning"]:
        """One for each of `count` experts, whose rows this has one after another."""

        def part(expert: int) -> Tuning:
            at = slice(expert * outputs, (expert + 1) * outputs)
            return Tuning(
                None if self.smoothing is None else self.smoothing.view(-1, inputs)[expert],
                qparams=self.qparams and self.qparams.of_outputs(at),
                qdata=None if self.qdata is None else self.qdata[at],
            )

        return {expert: part(expert) for expert in range(count)}

    def as_tensors(self) -> dict[str, Tensor]:
        found = {"smoothing": self.smoothing, "gain": self.gain, "qdata": self.qdata}
        if qparams := self.qparams:
            checksum = [] if self.checksum is None else [self.checksum]
            rule = torch.tensor([qparams.limit, qparams.per_channel, *checksum], device="cpu")
            found |= {"scale": qparams.scale, "zero_point": qparams.zero_point, "rule": rule}
        return {name: value for name, value in found.items() if value is not None}

    @classmethod
    def of_tensors(cls, find: Callable[[str], Any]) -> Self:
        """The reverse of `as_tensors`. `find` gives None for a name that it does not have."""
        self = cls(find("smoothing"), find("gain"))
        if (rule := find("rule")) is not None:
            limit, per_channel, *checksum = rule.tolist()
            self.qparams = WeightQParams(
                find("scale"), find("zero_point"), limit, bool(per_channel)
            )
            self.qdata, self.checksum = find("qdata"), next(iter(checksum), None)
        return self

    def on(self, device: torch.device) -> Self:
        moved = {k: v if k == "rule" else v.to(device) for k, v in self.as_tensors().items()}
        return self.of_tensors(moved.get)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """What is in a file stays there."""
        memo.update({id(t): t for t in self.as_tensors().values() if is_mapped(t)})
        return type(self)(**copy.deepcopy(vars(self), memo))


def in_chunks(
    weight: Tensor, compute: Callable[[slice], Sequence[Tensor]], unit: int = 1, size: int = _CHUNK
) -> list[Tensor]:
    """Joins the results for slices of about `size` weights. Each entry is for `unit` outputs."""
    size *= 1 if weight.is_cpu else _ON_A_DEVICE
    step = int4.PANEL * max(1, size // (int4.PANEL * weight[0].numel()))
    results: list[Tensor] = []
    for start in range(0, len(weight), step):
        parts = compute(slice(start, start + step))
        results = results or [p.new_empty(-(-len(weight) // unit), *p.shape[1:]) for p in parts]
        for result, part in zip(results, parts, strict=True):
            result[start // unit : start // unit + len(part)] = part
    return results


def checksum_of(weight: Tensor) -> int:
    """Returns a checksum of a weight's values, whatever its layout."""
    (sums,) = in_chunks(weight, lambda at: [weight[at].float().view(torch.int32).flatten(1).sum(1)])
    return int((sums.cpu() * torch.arange(1, len(sums) + 1, device="cpu")).sum())
