"""Checks what calibration left in a model's observers, and takes them out of its graphs."""

import warnings
from collections.abc import Iterator

from torch import Tensor, fx, nn

from fxq.errors import CalibrationError, FxqWarning
from fxq.nn.graph_module import GraphModule, fetch
from fxq.observers.base import RangeObserver
from fxq.observers.reading import grid_of
from fxq.passes.plan import Edge

_HOW = (
    "Run batches through the prepared model, or call fxq.calibrate(prepared, batches), before "
    "convert_fx."
)


def observers_of(graph_module: GraphModule) -> Iterator[tuple[Edge, fx.Node, nn.Module]]:
    nodes = {node.name: node for node in graph_module.graph.nodes}
    for edge in graph_module._fxq_plan.edges:
        yield edge, nodes[edge.observer], fetch(graph_module, nodes[edge.observer].target)


def skipped_by(observer: nn.Module) -> int:
    return int(observer.skipped) if isinstance(observer, RangeObserver) else 0


def _has_data(observer: nn.Module) -> bool:
    return not isinstance(observer, RangeObserver) or observer.has_data()


def _has_run(graph_module: GraphModule) -> bool:
    observers = [observer for _, _, observer in observers_of(graph_module)]
    return any(_has_data(observer) or skipped_by(observer) for observer in observers)


def calibrated_graphs(graph_modules: list[GraphModule]) -> list[GraphModule]:
    """Those that calibration reached. A branch that only the example took may be left out."""
    observed = [graph for graph in graph_modules if graph._fxq_plan.edges]
    reached = [graph for graph in observed if _has_run(graph)]
    skipped = []
    for graph in reached or observed:
        for edge, _, observer in observers_of(graph):
            edge.skipped = skipped_by(observer)
            subject = edge.description[0].upper() + edge.description[1:]
            if not _has_data(observer) and edge.skipped:
                raise CalibrationError(
                    f"{subject} was all NaN or infinity. Check the calibration data."
                )
            if not _has_data(observer):
                raise CalibrationError(f"{subject} saw no data. {_HOW}")
            skipped += [f"{edge.skipped} in {edge.description}"] if edge.skipped else []
    if skipped:
        message = f"Calibration skipped NaN or infinite values: {'; '.join(skipped)}."
        warnings.warn(message, FxqWarning, stacklevel=4)
    missed = [layer for g in observed if g not in reached for layer in g._fxq_plan.layers]
    for layer in missed:
        layer.reason, layer.output = layer.reason or "it never ran in calibration", "float"
    if missed:
        names = ", ".join(repr(layer.path) for layer in missed)
        warnings.warn(
            f"{names} never ran in calibration, and stay in float.", FxqWarning, stacklevel=4
        )
    return reached


def remove_observers(graph_module: GraphModule) -> list[Tensor]:
    """Returns the grid of each edge."""
    grids = []
    for edge, node, observer in list(observers_of(graph_module)):
        grids.append(grid_of(observer, edge.description))
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph_module.remove_private(node)
    graph_module._fxq_plan.is_lowered = True
    graph_module.tidy({})
    return grids
