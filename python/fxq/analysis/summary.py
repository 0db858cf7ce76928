"""Says which layers of a prepared or converted model are quantized, and why any is not."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from fxq.errors import ConfigError, warn
from fxq.ir.plan import LayerReport, ModelPlan, Outcome
from fxq.ops.native import engines, kernels_of
from fxq.passes.convert.calibrated import observers_of, skipped_by
from fxq.runtime.deferred import check_built
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import find_model_plan, plan_of

_HEADER = ("layer", "op", "runs in", "engine", "writes", "size", "MACs")
_TEXT_COLUMNS = 5
_LOW_COVERAGE = 0.8


def _in_bytes(size: float) -> str:
    unit = next((i for i in range(3) if size < 999.5 * 1000**i), 3)
    return f"{size / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB')[unit]}" if size else ""


def _int8_share(layers: list[LayerReport]) -> float:
    total = sum(layer.macs for layer in layers)
    return sum(layer.macs for layer in layers if not layer.reason) / max(total, 1)


@dataclass(frozen=True, repr=False)
class Summary:
    """What runs in int8 and what does not. Print it."""

    _layers: list[LayerReport]
    _notes: list[str]
    _engine: str
    output_error: float | None = None  # what `quantize` measured, as a share of float's result

    @property
    def int8_mac_fraction(self) -> float:
        """The share of the example's multiply-accumulates with weights that run in int8."""
        return _int8_share(self._layers)

    def _cells(self, layer: LayerReport) -> tuple[str, ...]:
        mode, engine, size = "float", "", float(layer.weights * layer.float_bytes)
        if not layer.reason:
            mode, size = f"int{layer.bits} {layer.mode.value}", layer.weights * layer.bits / 8
            is_own = layer.is_native and self._engine in engines()
            engine = "native" if is_own else kernels_of(self._engine)
        texts = (layer.name or layer.path or "(model)", layer.pattern, mode, engine, layer.output)
        return *texts, _in_bytes(size), f"{layer.macs:,}", layer.reason or layer.choice

    def __repr__(self) -> str:
        rows = [(*_HEADER, ""), *map(self._cells, self._layers)]
        widths = [max(len(row[i]) for row in rows) for i in range(len(_HEADER))]
        formats = [f"{{:{'<' if i < _TEXT_COLUMNS else '>'}{w}}}" for i, w in enumerate(widths)]
        lines = ["  ".join([*formats, "{}"]).format(*row).rstrip() for row in rows]
        total = f"{self.int8_mac_fraction:.1%} of MACs run in int8."
        return "\n".join([*lines, total, *self._notes])


def _left_out(whole: ModelPlan, path: str) -> LayerReport:
    layer = replace(whole.weighted[path], macs=whole.macs.get(path, 0))
    if not layer.macs and not layer.was_called:
        return replace(layer, reason="the example did not call it")
    if path in whole.untraced:
        return replace(layer, reason=f"it {whole.untraced[path]}")
    if layer.is_excluded:
        return replace(layer, reason="its qconfig is None")
    return replace(
        layer, reason="Python code computes with its weight in a way that has no int8 form"
    )


def _layers(whole: ModelPlan, graphs: list[GraphModule]) -> Iterator[LayerReport]:
    traced: dict[str, list[LayerReport]] = defaultdict(list)
    others: dict[str, list[LayerReport]] = defaultdict(list)
    for layer in (layer for graph in graphs for layer in plan_of(graph).layers):
        traced[layer.path].append(layer)
    for layer in whole.layers:
        others[layer.path].append(layer)
    named = {*others, *(layer.name for layers in traced.values() for layer in layers)}
    for path in dict.fromkeys([*whole.weighted, *traced, *others]):
        yield from others[path]
        # Python may call a graph many times, so the totals come from the run of the whole model.
        total, once = whole.macs.get(path), sum(layer.macs for layer in traced[path])
        for layer in traced[path]:
            if total != 0 or layer.weights:  # or else `others` has all that this call computes
                yield replace(layer, macs=layer.macs * total // once) if total and once else layer
        if not traced[path] and (total or (total is None and path not in named)):
            yield _left_out(whole, path)


def _untraced(whole: ModelPlan) -> Iterator[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for path, reason in whole.untraced.items():
        by_reason[reason].append(repr(path) if path else "The model")
    for reason, (first, *others) in by_reason.items():
        alike = f" So are {len(others)} more modules." if others else ""
        yield f"{first} is called from Python, because it {reason}.{alike}"


def _skipped(graph: GraphModule) -> Iterator[tuple[str, int]]:
    if plan_of(graph).is_lowered:
        return ((edge.description, edge.skipped) for edge in plan_of(graph).edges)
    return ((edge.description, skipped_by(observer)) for edge, observer in observers_of(graph))


def _as_chosen(layer: LayerReport, outcome: Outcome | None) -> LayerReport:
    if not (outcome and (choice := (outcome.choices or {}).get(layer.name or layer.path))):
        return layer
    if layer.is_excluded:
        return replace(layer, reason=choice, is_excluded=False)
    return replace(layer, choice=layer.choice or choice)


def _measured(outcome: Outcome | None) -> Iterator[str]:
    if outcome and outcome.choices is not None:
        yield "Each layer has its fastest mode, unless its line says why not."
    if outcome and not math.isnan(outcome.error):
        data = "held-out" if outcome.is_unseen else "calibration"
        yield f"The error of the model's result is {outcome.error:.2%}, on {data} data."


def summary_of(whole: ModelPlan, graphs: list[GraphModule]) -> Summary:
    engine = whole.engine or engines()[0]
    error = whole.outcome.error if whole.outcome and not math.isnan(whole.outcome.error) else None
    if whole.notes is not None:
        return Summary(whole.layers, whole.notes, engine, error)
    notes = list(_untraced(whole))
    counts = (count for graph in graphs for count in _skipped(graph))
    notes += [f"Calibration skipped {n} NaN or infinite values in {at}." for at, n in counts if n]
    layers = [_as_chosen(layer, whole.outcome) for layer in _layers(whole, graphs)]
    return Summary(layers, [*_measured(whole.outcome), *notes], engine, error)


def summary(model: nn.Module) -> Summary:
    """A table of a prepared or converted model's layers, with the reason for each one in float."""
    check_built(model)
    whole: ModelPlan | None = find_model_plan(model)
    if whole is None:
        raise ConfigError("summary takes the result of prepare_fx, convert_fx or quantize.")
    return summary_of(whole, [graph for _, graph in graphs_in(model)])


def warn_of_low_coverage(model: nn.Module) -> None:
    """Warns if few MACs are quantized. Layers that the user left in float do not count."""
    layers = summary(model)._layers
    wanted = [layer for layer in layers if not layer.is_excluded]
    advice = "print(fxq.summary(model)) says why."
    if all(layer.reason for layer in wanted) and (wanted or not layers):
        warn(f"Nothing in this model runs in int8. {advice}")
    elif any(layer.macs for layer in wanted) and (share := _int8_share(wanted)) < _LOW_COVERAGE:
        warn(f"Only {share:.0%} of this model's multiply-accumulates run in int8. {advice}")
