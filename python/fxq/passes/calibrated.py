"""Checks what calibration left in a model's observers, and takes them out of its graphs."""

from collections.abc import Iterator

from torch import Tensor, nn

from fxq.capture.normalise import is_dropout, op_of
from fxq.errors import CalibrationError, warn
from fxq.nn.graph_module import GraphModule, fetch
from fxq.observers.base import RangeObserver
from fxq.observers.reading import grid_of, unwrapped
from fxq.passes.observe import has_data
from fxq.passes.plan import Edge, Plan
from fxq.passes.rewrite import bypass

_HOW = (
    "Run batches that are not empty through the prepared model (in train mode, if it is for QAT), "
    "or call fxq.calibrate(prepared, batches), before convert_fx."
)


def modules_of(graph_module: GraphModule) -> Iterator[tuple[Edge, nn.Module]]:
    """Each edge's observer, or in training the module around it."""
    targets = {node.name: node.target for node in graph_module.graph.nodes}
    for edge in graph_module._fxq_plan.edges:
        if edge.observer:
            yield edge, fetch(graph_module, targets[edge.observer])


def observers_of(graph_module: GraphModule) -> Iterator[tuple[Edge, nn.Module]]:
    return ((edge, unwrapped(module)) for edge, module in modules_of(graph_module))


def skipped_by(observer: nn.Module) -> int:
    return int(observer.skipped) if isinstance(observer, RangeObserver) else 0


def _was_missed(graph_module: GraphModule) -> bool:
    return not any(has_data(o) or skipped_by(o) for _, o in observers_of(graph_module))


def _check_edges(graph_module: GraphModule) -> Iterator[str]:
    """Yields a note for each edge that skipped values."""
    for edge, observer in observers_of(graph_module):
        edge.skipped = skipped_by(observer)
        if isinstance(observer, RangeObserver):
            low, high = map(float, observer.seen_range())
            edge.seen = min(low, 0), max(high, 0)
        subject = edge.description[0].upper() + edge.description[1:]
        if not has_data(observer) and edge.skipped:
            raise CalibrationError(
                f"{subject} was all NaN or infinity. Check the calibration data."
            )
        if not has_data(observer):
            raise CalibrationError(f"{subject} saw no data. {_HOW}")
        if edge.skipped:
            yield f"{edge.skipped} in {edge.description}"


def check_calibration(graph_modules: list[GraphModule]) -> list[GraphModule]:
    """Returns the graphs that stay in float, because only the example took their branch."""
    observed = [graph for graph in graph_modules if any(observers_of(graph))]
    missed = [graph for graph in observed if _was_missed(graph)]
    if len(missed) == len(observed) or any(
        g._fxq_plan.arrivals or g._fxq_plan.departures for g in missed
    ):
        missed = []
    if skipped := [
        note for graph in observed if graph not in missed for note in _check_edges(graph)
    ]:
        message = f"Calibration skipped NaN or infinite values: {'; '.join(skipped)}."
        warn(message)
    layers = [layer for graph in missed for layer in graph._fxq_plan.layers]
    for layer in layers:
        layer.reason, layer.output = layer.reason or "it never ran in calibration", "float"
    if layers:
        names = ", ".join(repr(layer.path) for layer in layers)
        message = f"{names} never ran in calibration, and stay in float."
        warn(message)
    return missed


def read_grids(graph_module: GraphModule, known: dict[GraphModule, list[Tensor]]) -> list[Tensor]:
    """The grid of each edge. `known` holds the results so far."""
    if graph_module not in known:
        observers = {id(edge): observer for edge, observer in modules_of(graph_module)}

        def grid(edge: Edge) -> Tensor:
            if edge.port is None:
                return grid_of(observers[id(edge)], edge.description)
            unit = fetch(graph_module, edge.port[0])
            return read_grids(unit, known)[unit._fxq_plan.ports[edge.port[1]]]

        known[graph_module] = [grid(edge) for edge in graph_module._fxq_plan.edges]
    return known[graph_module]


def remove_observers(graph_module: GraphModule) -> None:
    plan: Plan = graph_module._fxq_plan
    added = {edge.observer for edge in plan.edges}
    for node in graph_module.graph.nodes:
        if node.name in added:
            bypass(graph_module, node)
    plan.is_lowered = True
    graph_module.tidy({})


def remove_dropout(graph_module: GraphModule) -> None:
    for node in graph_module.graph.nodes:
        if is_dropout(op_of(graph_module, node)):
            bypass(graph_module, node)
    graph_module.tidy({})
