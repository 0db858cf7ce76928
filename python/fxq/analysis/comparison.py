"""The result of `compare`, as data and as a table."""

import math
import os
from dataclasses import dataclass, field

from fxq.analysis.layer_errors import BINS, Meter, Tally
from fxq.analysis.page import Histogram, Page, html_table
from fxq.analysis.summary import summary
from fxq.config.qconfig import QConfig, default_dynamic_qconfig, get_weight_only_qconfig
from fxq.io.container import replacing
from fxq.ops.neutral.histogram import bin_edges

# Each safer mode's qconfig, and how a user writes that.
SAFER: dict[str, tuple[QConfig | None, str]] = {
    "dynamic": (default_dynamic_qconfig, "fxq.default_dynamic_qconfig"),
    "weight-only": (get_weight_only_qconfig(), "fxq.get_weight_only_qconfig()"),
    "float": (None, "None"),
}
_HEADER = ("layer", "mode", "error alone", "accumulated", "clipped", "time", "in float")
_WORST, _HISTOGRAMS = 5, 9


@dataclass(frozen=True)
class LayerComparison:
    """An error is the RMS of the difference from float's result, over the RMS of that result."""

    name: str
    mode: str
    error: float  # when it is given float's own input
    accumulated_error: float  # when it is given what the int8 layers before it computed
    clipped: float  # the share of float's input that lies outside the calibrated range
    seconds: float  # for each batch
    float_seconds: float
    fix: str  # the line that gives it a safer qconfig


def _percent(share: float) -> str:
    return "" if math.isnan(share) else f"{share:.2%}"


def _cells(layer: LayerComparison) -> tuple[str, ...]:
    clipped = f"{layer.clipped:.4%}" if layer.mode == "static" else ""
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (layer.seconds, layer.float_seconds))
    errors = map(_percent, (layer.error, layer.accumulated_error))
    return layer.name or "(model)", layer.mode, *errors, clipped, *times


@dataclass(frozen=True, repr=False)
class Comparison:
    """The error of each layer. Print it, show it in a notebook, or call `save_html`."""

    layers: list[LayerComparison]  # in the order in which they run
    output_error: float
    _histograms: dict[str, Histogram] = field(default_factory=dict)
    _unmeasured: tuple[str, ...] = ()

    def worst(self, count: int = _WORST) -> list[LayerComparison]:
        """The layers that add the most error alone."""
        measured = (layer for layer in self.layers if not math.isnan(layer.error))
        return sorted(measured, key=lambda layer: -layer.error)[:count]

    def _notes(self) -> list[str]:
        notes = [f"The error of the model's result is {_percent(self.output_error) or 'unknown'}."]
        if self._unmeasured:
            notes.append(f"Quantized, but not measured: {', '.join(self._unmeasured)}.")
        return notes

    def __repr__(self) -> str:
        rows = [_HEADER, *map(_cells, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = "  ".join(f"{{:{'<' if i < 2 else '>'}{w}}}" for i, w in enumerate(widths))
        fixes = [f"  {layer.fix}  # {_percent(layer.error)}" for layer in self.worst(3)]
        advice = ["For the layers that add the most:", *fixes] if fixes else []
        return "\n".join(
            [*(formats.format(*row).rstrip() for row in rows), *self._notes(), *advice]
        )

    def _repr_html_(self) -> str:
        return html_table(_HEADER, list(map(_cells, self.layers)), self._notes())

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one page that needs no other file. It takes matplotlib."""
        shown = [layer.name for layer in self.worst(len(self.layers))]
        page = Page(
            notes=self._notes(),
            worst=[(*_cells(layer)[:3], _cells(layer)[4], layer.fix) for layer in self.worst()],
            depth=[(layer.name, layer.error, layer.accumulated_error) for layer in self.layers],
            histograms=[self._histograms[n] for n in shown if n in self._histograms][:_HISTOGRAMS],
            table=html_table(_HEADER, list(map(_cells, self.layers))),
        )
        text = page.html()
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")


def _layer(name: str, tally: Tally, batches: int) -> LayerComparison:
    fix = f"mapping.set_module_name({tally.module!r}, {SAFER[tally.fix][1]})"
    errors = (tally.alone.relative, tally.accumulated.relative)
    times = (tally.seconds / batches, tally.float_seconds / batches)
    return LayerComparison(
        name, tally.mode, *errors, tally.clipped / max(tally.values, 1), *times, fix
    )


def _histogram(name: str, tally: Tally) -> Histogram:
    edges = bin_edges(*tally.inputs.seen_range(), BINS)
    return Histogram(name, edges.tolist(), tally.inputs.histogram.tolist(), tally.ends)


def unmeasured(meter: Meter) -> dict[str, str]:
    """The names of such quantized layers, and of their modules."""
    layers = (r for r in summary(meter.twins.quantized)._layers if r.macs and not r.reason)
    modules = {tally.module for tally in meter.tallies.values()}
    found = ((layer.name or layer.path or "(model)", layer.path) for layer in layers)
    return {n: path for n, path in found if n not in meter.tallies and path not in modules}


def comparison_of(meter: Meter) -> Comparison:
    tallies = meter.tallies.items()
    layers = [_layer(name, tally, meter.batches) for name, tally in tallies]
    histograms = {name: _histogram(name, t) for name, t in tallies if t.inputs.has_data()}
    return Comparison(layers, meter.output.relative, histograms, tuple(unmeasured(meter)))
