"""Checks what calibration left in a model's observers, and takes them out of its graphs."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxq.errors import CalibrationError, warn
from fxq.ir.metadata import meta_of
from fxq.ir.ops import is_dropout, op_of
from fxq.ir.plan import Edge
from fxq.observers.base import RangeObserver
from fxq.observers.reading import qparams_of, unwrapped
from fxq.observers.switches import Observing
from fxq.passes.graph.rewrite import bypass, first_argument
from fxq.passes.prepare.observe import has_data, modules_of
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of, scope_of

_HOW = (
    "Run batches that are not empty through the prepared model (in train mode, if it is for QAT), "
    "or call fxq.calibrate(prepared, batches), before convert_fx. To load a converted model's "
    "state_dict, calibrate on one random batch first, or use fxq.save and fxq.load."
)
# A moving average lags its data, and training goes on past a range that is frozen.
_UNKNOWN_REACH = 8
_COARSE = 4 / 255  # of the quantized range


def observers_of(gm: GraphModule) -> Iterator[tuple[Edge, nn.Module]]:
    return ((edge, unwrapped(module)) for edge, module in modules_of(gm))


def skipped_by(observer: nn.Module) -> int:
    return int(observer.skipped) if isinstance(observer, RangeObserver) else 0


def _is_unobserved(observer: nn.Module) -> bool:
    return not (has_data(observer) or skipped_by(observer))


def _note_extremes(edge: Edge, module: nn.Module) -> None:
    observer = unwrapped(module)
    if isinstance(observer, RangeObserver):
        lows, highs = observer.seen_range()
    else:
        qparams = qparams_of(module, edge.description)
        lows, highs = (qparams[2:] - qparams[1]) * qparams[0]
    is_averaged = getattr(observer, "averaging_constant", None) is not None
    edge.knows_extremes = isinstance(observer, RangeObserver) and not (
        is_averaged or isinstance(module, Observing)
    )
    room = 1 if edge.knows_extremes else _UNKNOWN_REACH
    faintest = getattr(getattr(observer, "peaks", None), "faintest", None)
    edge.faintest = float(faintest) if edge.knows_extremes and faintest is not None else 0
    low, high = edge.padding_seen
    edge.seen = min(low, float(lows.min()) * room), max(high, float(highs.max()) * room)


def _check_edges(gm: GraphModule, may_be_unobserved: bool) -> Iterator[str]:
    """Yields a note for each edge that skipped values."""
    for edge, module in modules_of(gm):
        observer = unwrapped(module)
        edge.skipped, edge.seen = skipped_by(observer), None
        subject = edge.description[0].upper() + edge.description[1:]
        if has_data(observer):
            _note_extremes(edge, module)
        elif edge.skipped:
            raise CalibrationError(
                f"{subject} was all NaN or infinity. Check the calibration data."
            )
        elif not may_be_unobserved:
            raise CalibrationError(f"{subject} saw no data. {_HOW}")
        if edge.skipped:
            yield f"{edge.skipped} in {edge.description}"


def _check_not_zeros(graph_modules: list[GraphModule]) -> None:
    """Raises if a model's one input was all zeros. `calibrate` has its own check of that."""
    for graph in (graph for graph in graph_modules if not scope_of(graph).module_path):
        inputs = [n.name for n in graph.graph.find_nodes(op="placeholder") if meta_of(n).tensor]
        for edge, observer in observers_of(graph):
            is_known = [edge.value] == inputs and isinstance(observer, RangeObserver)
            if is_known and not any(end.any() for end in observer.seen_range()):  # type: ignore[operator]
                raise CalibrationError(
                    f"Calibration saw only zeros in {edge.description}, so its ranges would fit no "
                    "real input. Calibrate on real data."
                )


def check_calibration(graph_modules: list[GraphModule]) -> None:
    """Fills in what each edge saw. One that saw nothing is left without `seen`."""
    observers = (observer for graph in graph_modules for _, observer in observers_of(graph))
    has_run = not all(map(_is_unobserved, observers))
    if skipped := [
        note
        for graph in graph_modules
        for note in _check_edges(graph, has_run and not plan_of(graph).has_ports)
    ]:
        warn(f"Calibration skipped NaN or infinite values: {'; '.join(skipped)}.")
    _check_not_zeros(graph_modules)


def read_qparams(gm: GraphModule, known: dict[GraphModule, list[Tensor]]) -> list[Tensor]:
    """Reads the qparams of each edge. `known` holds the results so far."""
    if gm not in known:
        observers = {id(edge): observer for edge, observer in modules_of(gm)}

        def qparams(edge: Edge) -> Tensor:
            if edge.is_unobserved:
                return torch.empty(0)
            if edge.port is None:
                return qparams_of(observers[id(edge)], edge.description, edge.channels)
            unit = fetch(gm, edge.port[0])
            return read_qparams(unit, known)[plan_of(unit).ports[edge.port[1]]]

        known[gm] = [qparams(edge) for edge in plan_of(gm).edges]
    return known[gm]


def _coarse_layers(gm: GraphModule, all_qparams: list[Tensor]) -> Iterator[str]:
    plan = plan_of(gm)
    observers = {id(edge): observer for edge, observer in observers_of(gm)}
    reports = {report.node: report for report in plan.layers}
    for step in (step for step in plan.steps if step.weight):
        index = step.inputs[0]
        observer = None if index is None else observers.get(id(plan.edges[index]))
        peak = (peaks := getattr(observer, "peaks", None)) and peaks.typical()
        if peak and index is not None and len(qparams := all_qparams[index]):
            levels, report = peak / float(qparams[0]), reports[step.nodes[0]]
            if levels < float(qparams[3] - qparams[2]) * _COARSE:
                yield f"{report.name or report.path!r} ({levels:.1f})"


def warn_of_coarse_ranges(all_qparams: dict[GraphModule, list[Tensor]]) -> None:
    if layers := [name for pair in all_qparams.items() for name in _coarse_layers(*pair)]:
        warn(
            "A few large values set the input range of these layers, and leave most channels only "
            f"so many levels: {', '.join(layers)}. The result may be ruined. Call fxq.smooth and "
            "fxq.equalize before calibration, give them another qconfig, or use fxq.quantize."
        )


def remove_observers(gm: GraphModule) -> None:
    plan = plan_of(gm)
    added = {edge.observer for edge in plan.edges}
    for node in gm.graph.nodes:
        if node.name in added:
            bypass(gm, node)
    plan.is_lowered = True
    gm.tidy({})


def remove_dropout(gm: GraphModule) -> None:
    for node in gm.graph.nodes:
        if is_dropout(op_of(gm, node)):
            meta_of(first_argument(node)).values += meta_of(node).values
            bypass(gm, node)
    gm.tidy({})
