"""Reads the scopes and qconfigs of a prepared or converted model's nodes."""

from collections.abc import Iterator

from torch import nn

from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError
from fxq.ir.metadata import NodeMeta, Scope, meta_of
from fxq.paths import join
from fxq.runtime.deferred import check_built
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph
from fxq.runtime.state import find_model_plan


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
