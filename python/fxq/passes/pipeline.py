"""The passes in order, from a working copy to a prepared model and on to a converted one."""

from typing import Any

from torch import Tensor, nn

from fxq.capture.architecture import forget_settings
from fxq.capture.calls import Example
from fxq.capture.context import Context
from fxq.capture.model import Survey, capture
from fxq.capture.normalise import normalise, op_of
from fxq.config.custom import PrepareCustomConfig
from fxq.config.request import Request
from fxq.config.resolve import qconfig_of_module, resolve_qconfigs
from fxq.errors import ConfigError
from fxq.formats.int8 import Int8Format
from fxq.ir.metadata import facts_of
from fxq.ir.plan import LayerReport, ModelPlan
from fxq.ir.weights import WeightTable
from fxq.observers.steps import end_step, start_step
from fxq.observers.switches import Observing
from fxq.ops.vocabulary import LAYER_KINDS
from fxq.passes.builders import Lowering
from fxq.passes.calibrated import (
    check_calibration,
    modules_of,
    read_grids,
    remove_dropout,
    remove_observers,
)
from fxq.passes.constants import settle_devices
from fxq.passes.custom_modules import observe_custom_module
from fxq.passes.embeddings import keep_embeddings_in_float, tie_embeddings
from fxq.passes.fold import fold_planned_norms
from fxq.passes.loose import plan_loose_weights
from fxq.passes.lower import lower
from fxq.passes.observe import insert_observers
from fxq.passes.patterns import BackendMatches
from fxq.passes.planner import Planner
from fxq.passes.ports import find_ports
from fxq.passes.recurrent import plan_recurrent_layers
from fxq.passes.reference import REFERENCE_REASON, lower_to_reference
from fxq.passes.respell import (
    as_function,
    spell_out_output_sizes,
    spell_products_as_layers,
    spell_views_as_reshapes,
)
from fxq.passes.retire import Retirement
from fxq.passes.simulate import simulate_int8, stop_simulating
from fxq.passes.unobserved import demote_unobserved
from fxq.passes.untraced import lower_functional_weights, lower_recurrent_layers
from fxq.passes.weight_plans import table_of_graphs
from fxq.paths import fetch, layer_name
from fxq.runtime.graph_module import GraphModule, graphs_in, recompiled
from fxq.runtime.state import attach_state, state_of, whole_plan


def _marked_modules(model: nn.Module, request: Request) -> dict[Any, PrepareCustomConfig]:
    """The root and the standalone modules, where they have int8 inputs or outputs."""
    marked, called = {}, _called_by_graphs(model)
    for path, settings in request.settings.items():
        custom = settings.custom
        if custom.input_quantized_indexes or custom.output_quantized_indexes:
            module = fetch(model, path)
            if not isinstance(module, GraphModule) or (path and module not in called):
                raise ConfigError(
                    f"{path or 'The model'!r} has int8 inputs or outputs, so it and its caller "
                    "must be traced. Without them, fxq.summary(prepared) says what was not."
                )
            marked[module] = custom
    return marked


def _called_by_graphs(model: nn.Module) -> set[nn.Module]:
    graphs = [graph for _, graph in graphs_in(model)]
    return {fetch(g, str(n.target)) for g in graphs for n in g.graph.find_nodes(op="call_module")}


def _spell_layers_as_functions(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        op = op_of(graph, node)
        if op and op.type.kind in LAYER_KINDS and facts_of(node).qconfig:
            as_function(graph, node, op)


def _model_plan(survey: Survey, request: Request) -> ModelPlan:
    def report(path: str, module: nn.Module) -> LayerReport:
        weights = [p for p in module.parameters(recurse=False) if p.dim() > 1]
        name, size = (
            request.index.scopes[path].module_type.__name__,
            weights[0].element_size() if weights else 4,
        )
        layer = LayerReport(path, name, 0, sum(weight.numel() for weight in weights), size)
        qconfig = qconfig_of_module(path, request.settings_for(path).mapping, request.index)
        layer.is_excluded = qconfig is None or path in sealed
        used = (survey.uses.get(id(weight)) for weight in weights)
        layer.was_called = any(uses and (uses.roles or uses.is_read) for uses in used)
        return layer

    inner = (module for outer in request.sealed for module in outer.modules())
    sealed = {request.index.scope_of(m).module_path for m in inner if m in request.index}
    reports = {path: report(path, module) for path, module in survey.weighted.items()}
    return ModelPlan(survey.macs, survey.untraced, reports)


def _check_trainable(model: nn.Module, table: WeightTable) -> None:
    keep_embeddings_in_float(model, table, lambda *_: "embeddings are not quantized in training")
    for weight, use in table.uses():
        if not isinstance(use.format, Int8Format):
            raise ConfigError(
                f"{layer_name(weight.paths[0])!r} has {use.format.bits}-bit groups, which training "
                "cannot simulate. Use prepare_fx, or a FakeQuantize with bits=4."
            )


def _cover_repeated_calls(model: nn.Module, paths: list[str]) -> None:
    graphs = (graph for path, graph in graphs_in(model) if path in paths)
    quantizers = (m for graph in graphs for _, m in modules_of(graph) if isinstance(m, Observing))
    if sum(quantizer.expect_several_calls() for quantizer in quantizers):
        model.register_forward_pre_hook(start_step)
        model.register_forward_hook(end_step, always_call=True)


def prepare(
    request: Request, example: Example, training: bool, keeps_root: bool = False
) -> nn.Module:
    standalone = request.standalone_modules()
    context = Context(request.index, training, standalone, request.sealed, keeps_root=keeps_root)
    preserved = {path: s.custom.preserved_attributes for path, s in request.settings.items()}
    model, survey = capture(request.model, context, example, preserved)
    whole = _model_plan(survey, request)
    forget_settings(model, survey.stateful)
    resolve_qconfigs(model, request.index, lambda path: request.settings_for(path).mapping)
    marked, graphs = _marked_modules(model, request), list(graphs_in(model))[::-1]
    for path, graph in graphs:
        spell_out_output_sizes(graph)
        spell_products_as_layers(graph)
        if training:
            _spell_layers_as_functions(graph)
        ports = find_ports(graph, path, marked.get)
        found = BackendMatches(graph.graph, normalise(graph), request.settings_for(path).backend)
        state_of(graph).plan = Planner(graph, found, ports).make()
    whole.weights = table_of_graphs(model)
    if training:
        _check_trainable(model, whole.weights)
    else:
        plan_loose_weights(model, request, survey.uses, whole)
        tie_embeddings(model, request, whole.weights, survey.uses)
    for _, graph in graphs:
        # Training needs each norm as it is, so there the fold is simulated, and done at convert.
        if not training:
            fold_planned_norms(graph)
        insert_observers(graph, training)
        if training:
            simulate_int8(graph)
    if training:
        _cover_repeated_calls(model, survey.repeated)
    plan_recurrent_layers(model, request, whole)
    for module, classes in request.custom_modules.items():
        path = request.index.scope_of(module).module_path
        if qconfig := qconfig_of_module(path, request.settings_for(path).mapping, request.index):
            observe_custom_module(model, module, classes, qconfig, training)
    attach_state(model).model_plan = whole
    return recompiled(model)


def read_calibration(model: nn.Module) -> dict[GraphModule, list[Tensor]]:
    """The grids of each graph. It raises if calibration is unusable."""
    graphs = [graph for _, graph in graphs_in(model)]
    check_calibration(graphs)
    grids: dict[GraphModule, list[Tensor]] = {}
    for graph in graphs:
        read_grids(graph, grids)
    return grids


def convert(
    model: nn.Module, grids: dict[GraphModule, list[Tensor]], lowering: Lowering, reference: bool
) -> None:
    graphs, whole = [graph for _, graph in graphs_in(model)], whole_plan(model)
    for graph in graphs:
        stop_simulating(graph)
        settle_devices(graph)
        remove_observers(graph)
        fold_planned_norms(graph)
    demote_unobserved(graphs)
    lowering.retirement = Retirement(model)
    if reference:
        keep_embeddings_in_float(model, whole.weights, lambda *_: REFERENCE_REASON)
    else:
        lower_functional_weights(model, whole.weights, lowering)
    for graph in graphs:
        spell_views_as_reshapes(graph)
        (lower_to_reference if reference else lower)(graph, grids[graph], lowering)
        remove_dropout(graph)
    lowering.retirement.finish()
    recompiled(model)
    if reference:
        for layer in whole.layers:
            layer.reason = REFERENCE_REASON
    else:
        lower_recurrent_layers(model, whole.weights, lowering)
    for _, use in whole.weights.uses():
        use.tuning = use.input_mean = None  # the table outlives convert, and these are large
    whole.is_converted = True
    whole.engine = "reference" if reference else "debug" if lowering.debug else lowering.engine
