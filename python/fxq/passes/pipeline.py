"""The passes in order, from a working copy to a prepared model and on to a converted one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fxq.capture.calls import Call
from fxq.capture.context import Context
from fxq.capture.model import capture
from fxq.capture.normalise import normalise, op_of
from fxq.config.custom import PrepareCustomConfig
from fxq.config.request import Request
from fxq.config.resolve import qconfig_of_module, resolve_qconfigs
from fxq.errors import ConfigError
from fxq.nn.facts import facts_of
from fxq.nn.graph_module import GraphModule, fetch, graphs_in
from fxq.ops.vocabulary import LAYER_KINDS
from fxq.passes.builders import Lowering
from fxq.passes.calibrated import check_calibration, read_grids, remove_dropout, remove_observers
from fxq.passes.constants import settle_devices
from fxq.passes.custom_modules import observe_custom_module
from fxq.passes.fold import fold_planned_norms
from fxq.passes.match import Matcher
from fxq.passes.observe import insert_observers
from fxq.passes.planner import Planner
from fxq.passes.ports import find_ports
from fxq.passes.recurrent import plan_recurrent_layers
from fxq.passes.respell import as_function, spell_out_output_sizes, spell_products_as_layers
from fxq.passes.simulate import simulate_int8, stop_simulating

Lower = Callable[[GraphModule, list[Tensor], Lowering], None]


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


def prepare(request: Request, example: Call, training: bool) -> nn.Module:
    context = Context(request.index, training, request.standalone_modules(), request.sealed)
    preserved = {path: s.custom.preserved_attributes for path, s in request.settings.items()}
    model, survey = capture(request.model, context, example, preserved)
    resolve_qconfigs(model, request.index, lambda path: request.settings_for(path).mapping)
    marked = _marked_modules(model, request)
    for path, graph in reversed(list(graphs_in(model))):
        spell_out_output_sizes(graph)
        spell_products_as_layers(graph)
        if training:
            _spell_layers_as_functions(graph)
        ports = find_ports(graph, path, marked.get)
        found = Matcher(graph.graph, normalise(graph), request.settings_for(path).backend)
        graph._fxq_plan = Planner(graph, found, ports).make()
        # Training needs each norm as it is, so there the fold is simulated, and done at convert.
        if not training:
            fold_planned_norms(graph)
        insert_observers(graph, training)
        if training:
            simulate_int8(graph)
    plan_recurrent_layers(model, request)
    for module, classes in request.custom_modules.items():
        path = request.index.scope_of(module).module_path
        if qconfig := qconfig_of_module(path, request.settings_for(path).mapping, request.index):
            observe_custom_module(model, module, classes, qconfig, training)
    vars(model)["_fxq_survey"] = survey
    return model


def convert(model: nn.Module, lowering: Lowering, lower: Lower) -> None:
    graphs = [graph for _, graph in graphs_in(model)]
    missed = check_calibration(graphs)
    grids: dict[GraphModule, list[Tensor]] = {}
    for graph in graphs:
        read_grids(graph, grids)
    for graph in graphs:
        lowering.trained |= stop_simulating(graph)
        settle_devices(graph)
        remove_observers(graph)
        fold_planned_norms(graph)
        if graph not in missed:
            lower(graph, grids[graph], lowering)
        remove_dropout(graph)
