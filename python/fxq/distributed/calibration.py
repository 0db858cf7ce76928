"""Merges what each rank's observers saw of its own shard, so that all ranks convert alike."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxq.distributed.ranks import accelerator_of, from_all_ranks, talking_on
from fxq.errors import CalibrationError, FxqWarning
from fxq.observers.histogram import HistogramObserver
from fxq.observers.min_max import is_stock_min_max
from fxq.observers.reading import unwrapped
from fxq.ops.neutral.histogram import rebinned
from fxq.ops.neutral.ranges import current_range
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of

_Buffers = dict[str, Tensor]


@dataclass(frozen=True)
class _Report:
    """What one rank's observers held, by their paths."""

    before: dict[str, _Buffers]
    after: dict[str, _Buffers]
    padding: list[tuple[float, float]]  # of each edge
    faintest: dict[str, Tensor]  # of the observers that note it


def _observers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        path: module
        for path, module in model.named_modules()
        if hasattr(module, "calculate_qparams") and unwrapped(module) is module
    }


def _states(model: nn.Module) -> dict[str, _Buffers]:
    return {
        path: {name: value.to("cpu", copy=True) for name, value in observer.state_dict().items()}
        for path, observer in _observers(model).items()
    }


def _is_same(a: _Buffers, b: _Buffers) -> bool:
    return all(torch.equal(a[name], b[name]) for name in a)


def _merged(befores: list[_Buffers], afters: list[_Buffers]) -> _Buffers:
    """What several ranks held alike beforehand, as after an earlier merge, counts once."""
    repeated = [s for i, s in enumerate(befores) if any(_is_same(s, o) for o in befores[:i])]
    # A per-channel observer that saw nothing does not know its channels yet.
    sized = [state for state in afters if state["min_val"].numel()] or afters
    ranges = [current_range(s["min_val"], s["max_val"], s.get("seen")) for s in sized]
    lows, highs = (torch.stack(ends) for ends in zip(*ranges, strict=True))
    low, high = (end.view_as(sized[0]["min_val"]) for end in (lows.amin(0), highs.amax(0)))
    result = {"min_val": low, "max_val": high}
    if "seen" in sized[0]:
        known = low <= high
        result = {name: end.where(known, 0) for name, end in result.items()} | {
            "seen": known.float()
        }

    def count(state: _Buffers, name: str) -> Tensor:
        own = (state["min_val"], state["max_val"])
        return rebinned(state[name], own, (low, high)) if name == "histogram" else state[name]

    for name in sized[0].keys() & {"skipped", "histogram"}:
        terms = [*(count(s, name) for s in afters), *(-count(s, name) for s in repeated)]
        result[name] = torch.stack(terms).sum(0)
    return result


def _merge(model: nn.Module, reports: list[_Report]) -> None:
    observers, unknown = _observers(model), set()
    if any(report.after.keys() != observers.keys() for report in reports):
        raise CalibrationError(
            "The ranks have different observers, so they cannot be merged. Prepare each with the "
            "same model, configuration and kind of example, or pass merge_ranks=False."
        )
    for path, observer in observers.items():
        afters = [report.after[path] for report in reports]
        if is_stock_min_max(observer) or type(observer) is HistogramObserver:
            observer.load_state_dict(
                _merged([r.before[path] for r in reports if path in r.before], afters)
            )
        else:
            unknown.add(type(observer).__name__)
    if unknown:
        names = ", ".join(sorted(unknown))
        message = f"{names} cannot be merged across ranks, and knows only this rank's data."
        warnings.warn(message, FxqWarning, stacklevel=5)


@contextlib.contextmanager
def merging_ranks(model: nn.Module) -> Iterator[None]:
    """Merges the ranks' observers at the end, so shards may be uneven. All raise if one does."""
    before, failure = _states(model), None
    try:
        yield
    except Exception as error:
        failure = error
    edges = [edge for _, graph in graphs_in(model) for edge in plan_of(graph).edges]
    peaks = {path: getattr(o, "peaks", None) for path, o in _observers(model).items()}
    faintest = {path: p.faintest.cpu() for path, p in peaks.items() if p and p.faintest is not None}
    own = _Report(before, _states(model), [edge.padding_seen for edge in edges], faintest)
    with talking_on(accelerator_of(model)):
        _merge(model, reports := from_all_ranks(own, failure))
    for edge, *seen in zip(edges, *(report.padding for report in reports), strict=False):
        edge.padding_seen = min(low for low, _ in seen), max(high for _, high in seen)
    for path, value in (pair for report in reports for pair in report.faintest.items()):
        if own_peaks := peaks[path]:
            own_peaks.note_faintest(value)
