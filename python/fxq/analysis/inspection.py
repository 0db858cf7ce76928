"""Reads the scopes and qconfigs of a prepared or converted model's nodes."""

from collections.abc import Iterator

from torch import nn

from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError, check_type
from fxq.ir.metadata import NodeMeta, Scope, meta_of
from fxq.ir.outline import Outline
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.saved import SAVED
from fxq.paths import PRIVATE, fetch, join, layer_name
from fxq.runtime.deferred import check_built
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph
from fxq.runtime.state import find_model_plan, state_of


def _all_metadata(model: nn.Module) -> Iterator[tuple[str, NodeMeta]]:
    check_built(model)
    graphs = list(graphs_in(model)) if isinstance(model, nn.Module) else []
    if not graphs and not find_model_plan(model):
        raise ConfigError(
            f"This {type(model).__name__} has no fxq graph. Pass the result of prepare_fx, "
            "convert_fx or fuse_fx."
        )
    if getattr(find_model_plan(model), "notes", None) is not None:
        raise ConfigError(
            "A file keeps no scopes or qconfigs. fxq.summary describes a loaded model."
        )
    is_one_graph = isinstance(model, GraphModule) or installed_graph(model)
    for path, gm in graphs[:1] if is_one_graph else graphs:
        for node in gm.graph.nodes:
            if "fxq" in node.meta:
                yield join(path, node.name), meta_of(node)


def scope_map(gm: nn.Module) -> dict[str, Scope]:
    """Maps each node's name to the module whose `forward` holds it.

    If the root kept its Python forward, names start with the path of the module that has the graph.
    """
    return {name: meta.scope for name, meta in _all_metadata(gm)}


def qconfig_map(gm: nn.Module) -> dict[str, QConfig | None]:
    """Maps each node's name to the qconfig that the mapping gave it."""
    return {name: meta.qconfig for name, meta in _all_metadata(gm)}


def layer_map(model: nn.Module) -> dict[str, nn.Module]:
    """Maps the path of each float layer to the int8 module that does the work of its first call."""
    check_built(model)
    check_type("The model", model, nn.Module, "the result of quantize, convert_fx or load")
    found: dict[str, nn.Module] = {}
    for base, graph in graphs_in(model):
        replaced = (state_of(graph).outline or Outline()).replaced
        for target in (str(node.target) for node in graph.graph.find_nodes(op="call_module")):
            path, module = replaced.get(target, target), fetch(graph, target)
            if PRIVATE not in path.split(".") and type(module) in SAVED:
                found.setdefault(join(base, path), module)
    for module in model.modules():
        if isinstance(module, WeightedLayer) and module.source:
            found.setdefault(layer_name(module.source), module)
    return found
