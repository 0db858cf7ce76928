"""Plans each use of a weight from its qconfig, and fills the weight table with the graphs' uses."""

from collections.abc import Sequence

from torch import Tensor, nn

from fxq.config.qconfig import QConfig, default_qconfig
from fxq.errors import check_choice
from fxq.formats.base import FORMATS, WeightFormat
from fxq.formats.int8 import Int8Format
from fxq.ir.plan import LayerReport
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.observers.markers import GroupRange
from fxq.observers.reading import Mode, ObserverFactory, mode_of, row_quant_max, weight_observer
from fxq.ops.weight_calls import Role
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of


def _weight_only_format(factory: ObserverFactory, inputs: int) -> WeightFormat:
    marker = weight_observer(factory)
    if not isinstance(marker, GroupRange):
        return Int8Format(factory)
    check_choice("weight format", marker.format, FORMATS)
    if inputs < marker.group_size:  # part of a group may take more room than 8 bits do
        return Int8Format(default_qconfig.weight)
    return FORMATS[marker.format](marker.group_size)  # type: ignore[call-arg]


def plan_use(
    route: Route, role: Role, path: str | None, qconfig: QConfig, inputs: int, pair_limit: bool
) -> WeightUse:
    """Chooses a use's format and mode. `inputs` is how many each output has."""
    mode = mode_of(qconfig.activation)
    if mode is Mode.WEIGHT_ONLY:
        return WeightUse(route, role, path, _weight_only_format(qconfig.weight, inputs), mode)
    if role is Role.TABLE:  # rows differ too much to share a scale, whatever suits other layers
        return WeightUse(route, role, path, Int8Format(default_qconfig.weight), Mode.WEIGHT_ONLY)
    weight_observer(qconfig.weight)
    # Outside a graph, no observer can see the input.
    mode = mode if route is Route.GRAPH else Mode.DYNAMIC
    format = Int8Format(qconfig.weight, pair_limit)
    return WeightUse(route, role, path, format, mode, False, row_quant_max(qconfig.activation))


def weight_report(
    path: str, op: str, macs: int, weights: Sequence[Tensor], use: WeightUse
) -> LayerReport:
    """Makes the summary's row for a layer that is in no graph."""
    count, size = sum(w.numel() for w in weights), weights[0].element_size()
    return LayerReport(path, op, macs, count, size).planned(use)


def table_of_graphs(model: nn.Module) -> WeightTable:
    """The model's weight table, with the uses that the plans of its graphs have."""
    table = WeightTable.of(model)
    for path, graph in graphs_in(model):
        for use in filter(None, (step.weight for step in plan_of(graph).steps)):
            table.add(use, path)
    return table
