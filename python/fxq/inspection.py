"""Looking inside the graphs of a prepared or converted model."""

from collections.abc import Iterator

from torch import nn

from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError
from fxq.ir.metadata import Facts, Scope, facts_of
from fxq.nn.deferred import check_built
from fxq.paths import join
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph
from fxq.runtime.state import find_model_plan


def _all_facts(model: nn.Module) -> Iterator[tuple[str, Facts]]:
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
    for path, graph_module in graphs[:1] if is_one_graph else graphs:
        for node in graph_module.graph.nodes:
            if "fxq" in node.meta:
                yield join(path, node.name), facts_of(node)


def scope_map(gm: nn.Module) -> dict[str, Scope]:
    """For each node's name, the module whose `forward` holds it.

    If the root kept its Python forward, names start with the path of the module that has the graph.
    """
    return {name: facts.scope for name, facts in _all_facts(gm)}


def qconfig_map(gm: nn.Module) -> dict[str, QConfig | None]:
    """For each node's name, the qconfig that the mapping gave it."""
    return {name: facts.qconfig for name, facts in _all_facts(gm)}
