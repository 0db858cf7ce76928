"""Keeps an embedding tied to the layers that share its weight: in one format, or in float."""

from collections.abc import Callable, Iterator

from torch import nn

from fxq.capture.weight_log import Uses
from fxq.ir.metadata import meta_of
from fxq.ir.ops import op_of
from fxq.ir.plan import LayerReport
from fxq.ir.weights import Route, WeightTable, WeightUse
from fxq.passes.plan.request import Request
from fxq.paths import fetch, join
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of


def _embeddings(graph: GraphModule) -> list[tuple[WeightUse, LayerReport]]:
    plan = plan_of(graph)
    reports = {report.node: report for report in plan.layers}
    return [
        (s.weight, reports[s.nodes[0]]) for s in plan.steps if s.weight and s.weight.is_embedding
    ]


def keep_embeddings_in_float(
    model: nn.Module, table: WeightTable, reason: Callable[[WeightUse, LayerReport], str | None]
) -> None:
    """Takes out of the plans each embedding for which `reason` gives one."""
    for _, graph in graphs_in(model):
        dropped = set()
        for use, report in _embeddings(graph):
            report.reason = reason(use, report)
            dropped |= {use} if report.reason else set()
        if dropped:
            plan_of(graph).steps = [s for s in plan_of(graph).steps if s.weight not in dropped]
            table.remove(dropped)


def _float_linears(model: nn.Module) -> Iterator[str]:
    """The paths of the weights that graphs multiply by in float."""
    for path, graph in graphs_in(model):
        planned = {step.nodes[0] for step in plan_of(graph).steps}
        for node in graph.graph.nodes:
            op = op_of(graph, node) if meta_of(node).macs and node.name not in planned else None
            if op and op.type.name == "linear" and op.state:
                yield join(path, str(op.state["weight"]))


def tie_embeddings(
    model: nn.Module, request: Request, table: WeightTable, seen: dict[int, Uses]
) -> None:
    """Gives each embedding the format of its tied layer, unless a rule gives it other bits."""
    weights = {use: weight for weight, use in table.uses(Route.GRAPH) if use.is_embedding}
    in_float = {table.by_path.get(path) for path in _float_linears(model)} if weights else set()

    def tie(own: WeightUse, report: LayerReport) -> str | None:
        weight = weights[own]
        if getattr(seen.get(id(fetch(model, weight.paths[0]))), "is_read", False):
            return "other code computes with its weight"
        traced = [use for use in weight.uses if use.route is Route.GRAPH and not use.is_embedding]
        tied = [*(use for use in weight.uses if use.route is Route.FUNCTIONAL), *traced, own][0]
        is_float = weight in in_float or any(use.inputs_first for use in traced)
        if (is_float or tied.format.layout != own.format.layout) and request.has_rule(report.path):
            return None
        if is_float:
            return "it is tied to a layer in float"
        own.format, report.bits = tied.format, tied.format.bits
        return None

    keep_embeddings_in_float(model, table, tie)
