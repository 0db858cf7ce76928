"""Keeps routers at 8 bits. Their errors send a token to other experts, and they are small."""

from torch import nn

from fxq.capture.weight_log import Uses
from fxq.config.qconfig import default_qconfig
from fxq.formats.int8 import Int8Format
from fxq.ir.plan import ModelPlan
from fxq.passes.plan.request import Request
from fxq.paths import fetch, layer_name
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import plan_of


def widen_routers(
    model: nn.Module, request: Request, whole: ModelPlan, seen: dict[int, Uses]
) -> None:
    reports = [*whole.layers, *(r for _, graph in graphs_in(model) for r in plan_of(graph).layers)]
    for weight, use in whole.weights.uses():
        path = weight.paths[0]
        if use.format.bits >= 8 or any(other.is_embedding for other in weight.uses):
            continue
        uses = seen.get(id(fetch(model, path)))
        if uses and uses.is_router and not request.has_rule(path.rpartition(".")[0]):
            use.format = Int8Format(default_qconfig.weight)
            for report in (r for r in reports if (r.name or r.path) == layer_name(path)):
                report.bits, report.choice = 8, "it is a router"
