"""Plans a whole model: each of its graphs, and then the weights that are in none."""

from torch import nn

from fxq.capture.model import CaptureReport
from fxq.ir.ops import ops_of
from fxq.ir.plan import LayerReport, ModelPlan
from fxq.passes.graph.canonicalize import (
    canonicalize_layers,
    canonicalize_output_sizes,
    canonicalize_products,
)
from fxq.passes.plan.embeddings import keep_embeddings_in_float, tie_embeddings
from fxq.passes.plan.functional import plan_functional_weights
from fxq.passes.plan.patterns import BackendMatches
from fxq.passes.plan.planner import Planner
from fxq.passes.plan.ports import find_ports, marked_modules
from fxq.passes.plan.recurrent import plan_recurrent_layers
from fxq.passes.plan.request import Request
from fxq.passes.plan.resolve import resolve_qconfigs
from fxq.passes.plan.routers import widen_routers
from fxq.passes.plan.weights import table_of_graphs
from fxq.paths import fetch
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import state_of


def _model_plan(survey: CaptureReport, request: Request) -> ModelPlan:
    inner = (module for outer in request.sealed for module in outer.modules())
    sealed = {request.index.scope_of(m).module_path for m in inner if m in request.index}

    def report(path: str, module: nn.Module) -> LayerReport:
        weights = [p for p in module.parameters(recurse=False) if p.dim() > 1]
        name = request.index.scopes[path].module_type.__name__
        size = weights[0].element_size() if weights else 4
        layer = LayerReport(path, name, 0, sum(weight.numel() for weight in weights), size)
        layer.is_excluded = request.qconfig_of(path) is None or path in sealed
        used = (survey.uses.get(id(weight)) for weight in weights)
        layer.was_called = any(uses and (uses.roles or uses.is_read) for uses in used)
        return layer

    reports = {path: report(path, module) for path, module in survey.weighted.items()}
    return ModelPlan(survey.macs, survey.untraced, reports)


def _why_untrainable(model: nn.Module, report: LayerReport) -> str | None:
    is_sparse = getattr(fetch(model, report.path), "sparse", False)
    return "its gradient is sparse, and training would round all its rows" if is_sparse else None


def plan_model(
    model: nn.Module, request: Request, survey: CaptureReport, training: bool
) -> ModelPlan:
    whole = _model_plan(survey, request)
    resolve_qconfigs(model, request.index, lambda path: request.settings_for(path).mapping)
    marked = marked_modules(model, request)
    for path, graph in reversed(list(graphs_in(model))):  # a caller needs its callees' ports
        canonicalize_output_sizes(graph)
        canonicalize_products(graph)
        if training:
            canonicalize_layers(graph)
        ports = find_ports(graph, path, marked.get)
        found = BackendMatches(graph.graph, ops_of(graph), request.settings_for(path).backend)
        state_of(graph).plan = Planner(graph, found, ports).make()
    whole.weights = table_of_graphs(model)
    plan_functional_weights(model, request, survey.uses, whole)
    if training:
        keep_embeddings_in_float(
            model, whole.weights, lambda _, report: _why_untrainable(model, report)
        )
    tie_embeddings(model, request, whole.weights, survey.uses)
    widen_routers(model, request, whole, survey.uses)
    plan_recurrent_layers(model, request, whole)
    return whole
