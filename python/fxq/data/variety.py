"""Detects constant calibration data, whose ranges would fit no real input."""

from collections import defaultdict
from collections.abc import Iterator

from fxq.data.batches import Batches, Numbered
from fxq.data.calling import first_call
from fxq.data.items import tensors_in
from fxq.errors import CalibrationError


class Variety:
    def __init__(self, batches: Batches) -> None:
        self.batches, self.has_any = batches, False
        self._values = defaultdict[int, set[float]](set)  # of each input

    def note(self, batch: object) -> bool:
        """Whether anything has varied so far. Labels beside an input do not count."""
        if not self.has_any:
            call = first_call(self.batches.model, batch, self.batches.forward)[1]
            tensors = [t for t in tensors_in(call) if t.numel()]
            for i, x in enumerate([t for t in tensors if t.dim() > 1] or tensors):
                x = x.abs() if x.is_complex() else x
                self._values[i] |= {x.min().item(), x.max().item()}
                self.has_any |= not x.isfinite().all()  # convert has more to say of that
            self.has_any |= any(len(values) > 1 for values in self._values.values())
        return self.has_any

    def check(self) -> None:
        if self._values and not self.has_any:
            raise CalibrationError(
                f"Every value in the calibration data is {min(self._values[0]):g}, so its ranges "
                "would fit no real input. Calibrate on real data, or use a dynamic qconfig."
            )

    def __iter__(self) -> Iterator[Numbered]:
        for number, batch in self.batches:
            yield number, batch
            self.note(batch)
