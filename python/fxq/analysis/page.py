"""The HTML of a comparison. Its plots are inline SVG, in which names stay text."""

import importlib.util
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from fxq.errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALONE, _ACCUMULATED, _MUTED = "#c2410c", "#1d4ed8", "#64748b"
_MOST_LABELS = 60
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #0f172a; max-width: 1040px; margin: 2em auto;
       padding: 0 1em; background: #fff }
h1 { font-size: 1.5em; margin-bottom: 0.2em } h2 { font-size: 1.15em; margin: 1.6em 0 0.3em }
p { margin: 0.3em 0; color: #334155 } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 0.25em 0.6em; border-bottom: 1px solid #e2e8f0; text-align: right }
th:nth-child(-n+2), td:nth-child(-n+2), .worst tr > :last-child { text-align: left }
th { white-space: nowrap }
.worst td:last-child { font: 12px ui-monospace, monospace; background: #f1f5f9; user-select: all }
"""
_RC = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name may hold dollar signs
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.unicode_minus": False,
}


@dataclass(frozen=True)
class Histogram:
    name: str
    edges: list[float]
    counts: list[int]
    ends: tuple[float, float] | None  # of the chosen range


def html_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str] = ()
) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "\n".join([row("th", header), *(row("td", cells) for cells in rows)])
    return f"<table>\n{body}\n</table>{_paragraphs(notes)}"


def _paragraphs(texts: Sequence[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)


def _svg(figure: "Figure") -> str:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _plot_depth(figure: "Figure", layers: list[tuple[str, float, float]]) -> None:
    axes, places = figure.subplots(), range(len(layers))
    names, alone, accumulated = zip(*layers, strict=True)
    axes.bar(places, [100 * error for error in alone], color=_ALONE, label="Added alone")
    axes.plot([100 * error for error in accumulated], ".-", color=_ACCUMULATED, label="Accumulated")
    every = math.ceil(len(names) / _MOST_LABELS)
    axes.set_xticks(
        places[::every], names[::every], rotation=55, ha="right", rotation_mode="anchor", size=7
    )
    axes.set(ylabel="Error, % of float's result", xlim=(-1, len(names)), axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)


def _plot_histograms(figure: "Figure", histograms: list[Histogram]) -> None:
    for place, histogram in enumerate(histograms):
        axes = figure.add_subplot(math.ceil(len(histograms) / 3), 3, place + 1)
        used = [i for i, count in enumerate(histogram.counts) if count]
        first, last = used[0], used[-1] + 1
        # One is added, so that a single outlier shows on a logarithmic axis.
        heights = [math.log10(count + 1) for count in histogram.counts[first:last]]
        axes.stairs(heights, histogram.edges[first : last + 1], fill=True, color=_MUTED)
        if histogram.ends:
            axes.axvspan(*histogram.ends, color=_ACCUMULATED, alpha=0.08)
            for end in histogram.ends:
                axes.axvline(end, color=_ACCUMULATED, linestyle="--", linewidth=1)
        powers = range(0, math.ceil(max(heights)) + 1, 2)
        axes.set_yticks(powers, [f"1e{power}" if power else "0" for power in powers])
        axes.set_title(histogram.name, size=8)


@dataclass(frozen=True)
class Page:
    notes: list[str]
    worst: list[tuple[str, ...]]
    depth: list[tuple[str, float, float]]  # each layer's error alone, and accumulated
    histograms: list[Histogram]
    table: str

    def _plots(self) -> tuple[str, str]:
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError('save_html needs matplotlib. Install fxq with its extra, "[report]".')
        import matplotlib
        from matplotlib.figure import Figure

        def drawn(plot: Any, data: list[Any], height: float) -> str:
            if not data:
                return "<p>There is nothing to plot.</p>"
            plot(figure := Figure((10, height), layout="constrained"), data)
            return _svg(figure)

        with matplotlib.rc_context(_RC):  # type: ignore[arg-type]
            rows = math.ceil(len(self.histograms) / 3)
            depth = drawn(_plot_depth, self.depth, 4)
            return depth, drawn(_plot_histograms, self.histograms, 1.9 * rows)

    def html(self) -> str:
        depth, histograms = self._plots()
        worst = html_table(("layer", "mode", "error alone", "clipped", "fix"), self.worst)
        return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fxq: where the accuracy went</title>
<style>{_STYLE}</style>
<h1>Where the accuracy went</h1>
{_paragraphs(self.notes)}
<h2>The worst layers</h2>
<p>Apply a fix to the <code>QConfigMapping</code>, and pass that to
<code>fxq.quantize(model, batches, qconfig_mapping=mapping)</code>.</p>
<div class="worst">{worst}</div>
<h2>Error by depth</h2>
{depth}
<h2>The inputs of the worst layers</h2>
<p>Counts of values, after any smoothing. Those outside the dashed range are clipped. Only a static
layer has such a range.</p>
{histograms}
<h2>All layers</h2>
<p>An error is the RMS of the difference from float, over the RMS of float's result. Times are for
one batch.</p>
{self.table}
</html>
"""
