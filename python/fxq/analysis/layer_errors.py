"""Measures what each int8 layer does to the result."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxq._torch import buffers_of, tree_leaves
from fxq.analysis.pairing import Pair, Twins
from fxq.analysis.replay import replayable
from fxq.data.batches import Numbered
from fxq.data.calling import progress
from fxq.formats.base import FORMATS
from fxq.nn.quantized.layers import Int8Layer
from fxq.observers.histogram import HistogramObserver

BINS = 256
_WORTHWHILE = 0.25  # the most of a layer's squared error that a safer int8 mode may leave


@dataclass
class Error:
    noise: float = 0
    signal: float = 0

    def add(self, got: Tensor, wanted: Tensor) -> None:
        """Accumulates the error. It skips results of other sizes, and what float masks."""
        if got.numel() == wanted.numel():
            wanted = wanted.float()
            missed = got.reshape(wanted.shape) - wanted
            if not (finite := wanted.isfinite()).all():
                missed, wanted = missed[finite], wanted[finite]
            self.noise += float(torch.linalg.vector_norm(missed, dtype=torch.float64)) ** 2
            self.signal += float(torch.linalg.vector_norm(wanted, dtype=torch.float64)) ** 2

    def add_results(self, got: object, wanted: object) -> None:
        ours, theirs = (
            [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.is_floating_point()]
            for result in (got, wanted)
        )
        for pair in zip(ours, theirs, strict=False):
            self.add(*pair)

    @property
    def relative(self) -> float:
        """The RMS of the error over that of the float result. NaN if nothing was compared."""
        return math.sqrt(self.noise / self.signal) if self.signal else math.nan


def _by_row(got: Tensor, wanted: Tensor) -> float:
    """Sums each token's squared relative error, so that a few large tokens do not dominate."""
    sizes = wanted.float().norm(dim=-1).square()
    errors = (got.reshape(wanted.shape) - wanted).float().norm(dim=-1).square()
    return float((errors / (sizes + sizes.median() / 10)).nansum()) if sizes.numel() else 0


def _mode_of(pair: Pair, twins: Twins) -> str:
    layer: Any = pair.call.layer if pair.call else twins.recurrent[pair.name].directions[0].ih
    if pair.call and pair.call.qparams is not None:
        return "static"
    if isinstance(layer, Int8Layer) and not (pair.call and pair.call.is_lookup):
        return "dynamic"
    return "4-bit" if FORMATS[layer.format].bits < 8 else "weight-only"


@dataclass
class Tally:
    """The errors and times of one layer, summed over its calls."""

    module: str
    mode: str
    alone: Error = field(default_factory=Error)
    accumulated: Error = field(default_factory=Error)
    safer: dict[str, Error] = field(default_factory=lambda: defaultdict(Error))
    by_row: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # in each mode
    inputs: HistogramObserver = field(default_factory=lambda: HistogramObserver(BINS))
    ends: tuple[float, float] | None = None  # of the input's calibrated range
    clipped: int = 0
    values: int = 0
    seconds: float = 0
    float_seconds: float = 0

    def see_input(self, x: Tensor, qparams: Tensor | None) -> None:
        self.inputs(x)
        self.values += x.numel()
        if qparams is not None:
            (low, high), slack = (qparams[2:] - qparams[1]) * qparams[0], qparams[0] / 2
            self.ends = float(low.min()), float(high.max())
            self.clipped += int(((x < low - slack) | (x > high + slack)).count_nonzero())

    @property
    def fix(self) -> str:
        """The cheapest mode that takes away most of its error, and is not far from the best."""
        best = min((error.noise for error in self.safer.values()), default=0)
        most = min(_WORTHWHILE * self.alone.noise, best / _WORTHWHILE)
        enough = (mode for mode, error in self.safer.items() if error.noise <= most)
        return next(enough, "weight-only" if self.mode == "4-bit" else "float")


class Meter:
    def __init__(self, twins: Twins) -> None:
        self.twins, self.output = twins, Error()
        self.tallies: dict[str, Tally] = {}  # in the order of the calls
        self.batches = 0
        all_qparams = (buffers_of(layer).get("input_grid") for layer in replayable(twins.quantized))
        self._read = {repr(qparams.tolist()) for qparams in all_qparams if qparams is not None}

    def alone(self, pair: Pair) -> Tensor:
        """The rounding of a value counts for the layers that read it, or else for its writer."""
        y, call = pair.alone().reshape(pair.wanted.shape), pair.call
        qparams = buffers_of(call.layer).get("output_grid") if call and not call.use else None
        if (
            call is None
            or qparams is None
            or call.has_residual
            or repr(qparams.tolist()) in self._read
        ):
            return y
        return y + call.output_error(y)

    def _visit(self, pair: Pair) -> None:
        if pair.name not in self.tallies:
            self.tallies[pair.name] = Tally(pair.module, _mode_of(pair, self.twins))
        tally, call = self.tallies[pair.name], pair.call
        tally.alone.add(alone := self.alone(pair), pair.wanted)
        tally.accumulated.add(pair.accumulated(), pair.wanted)
        tally.seconds += pair.seconds
        tally.float_seconds += pair.float_seconds
        if call and pair.input is not None and not call.is_lookup:
            tally.see_input(call.smoothed(pair.input), call.qparams)
            for mode, product in call.in_safer_modes(pair.input):
                tally.safer[mode].add(product, pair.wanted)
                tally.by_row[mode] += _by_row(product, pair.wanted)
            if tally.safer and tally.mode not in tally.safer:
                tally.by_row[tally.mode] += _by_row(alone, pair.wanted)

    def measure_batch(self, batch: object, name: str) -> None:
        got = self.twins.run_int8(batch, name)
        self.output.add_results(got, self.twins.run_float(batch, name, self._visit))
        self.batches += 1

    def measure(self, numbered: Iterable[Numbered], count: int | None) -> None:
        with progress(numbered, "Comparing", "batch", count) as bar:
            for number, batch in bar:
                if not self.batches:  # packing the weights is not to be timed
                    self.twins.run_int8(batch, f"batch {number}")
                self.measure_batch(batch, f"batch {number}")

    def sensitivities(self, batch: object) -> dict[str, float]:
        """The error of the float model's result, with each layer in turn as its one int8 layer."""
        self.twins.run_int8(batch, "the first batch")
        wanted = self.twins.run_float(batch, "the first batch", lambda pair: None)

        def of(name: str) -> float:
            def swap(pair: Pair) -> Tensor | None:
                return self.alone(pair) if pair.name == name else None

            (error := Error()).add_results(
                self.twins.run_float(batch, "the first batch", swap), wanted
            )
            return error.relative if error.signal else self.tallies[name].alone.relative

        with progress(self.tallies, "Ranking", "layer") as names:
            return {name: of(name) for name in names}
