"""An embedding stays tied to the layers that share its weight: in their codes, or in float."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from fxq.capture.normalise import op_of
from fxq.capture.weight_log import Uses
from fxq.config.request import Request
from fxq.nn.facts import facts_of
from fxq.nn.graph_module import GraphModule, fetch, graphs_in
from fxq.passes.plan import LooseWeight, Plan, Step, WeightPlan


def _embeddings(graph: GraphModule) -> list[Step]:
    return [step for step in graph._fxq_plan.steps if step.weight and step.weight.is_embedding]


def _keep_in_float(graph: GraphModule, step: Step, reason: str) -> None:
    plan: Plan = graph._fxq_plan
    plan.steps = [other for other in plan.steps if other is not step]
    next(layer for layer in plan.layers if layer.node == step.nodes[0]).reason = reason


def keep_embeddings_in_float(graph: GraphModule, reason: str) -> None:
    for step in _embeddings(graph):
        _keep_in_float(graph, step, reason)


def _linear_plans(graph: GraphModule) -> Iterator[tuple[Tensor, WeightPlan | None]]:
    """The weight of each linear layer, and its plan if that rounds the rows as they are stored."""
    steps = {step.nodes[0]: step for step in graph._fxq_plan.steps}
    for node in graph.graph.nodes:
        op = op_of(graph, node) if facts_of(node).macs else None
        if op and op.type.name == "linear" and op.state:
            step = steps.get(node.name)
            is_plain = step and not op.type.transposed
            yield fetch(graph, str(op.state["weight"])), step.weight if step and is_plain else None


def tie_embeddings(
    model: nn.Module, request: Request, loose: list[LooseWeight], uses: dict[int, Uses]
) -> None:
    """A rule that gives one other bits than its twin has is obeyed, and unties them."""
    graphs = [graph for _, graph in graphs_in(model)]
    if not any(map(_embeddings, graphs)):
        return
    plans: dict[int, WeightPlan | None] = {id(fetch(model, w.paths[0])): w.plan for w in loose}
    for weight, plan in (pair for graph in graphs for pair in _linear_plans(graph)):
        plans[id(weight)] = plan and plans.get(id(weight), plan)
    for graph in graphs:
        for step in _embeddings(graph):
            own = step.weight
            assert own is not None
            key = id(fetch(graph, str(own.path)))
            tied = plans.get(key, own)
            report = next(r for r in graph._fxq_plan.layers if r.node == step.nodes[0])
            is_apart = tied is None or tied.group_size != own.group_size
            if key in uses and uses[key].is_read:
                _keep_in_float(graph, step, "other code computes with its weight")
            elif is_apart and request.has_rule(report.path):
                continue
            elif tied is None:
                _keep_in_float(graph, step, "it is tied to a layer in float")
            else:
                rounding = {"pair_limit": tied.pair_limit, "group_size": tied.group_size}
                step.weight = replace(own, factory=tied.factory, **rounding)  # type: ignore[arg-type]
                report.bits = tied.bits
