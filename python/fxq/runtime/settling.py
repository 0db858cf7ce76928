"""Brings a model's guards, parts and class up to date with its graphs, after passes have run."""

from collections import Counter
from typing import Any

from torch import nn

from fxq._torch import load_hooks_of
from fxq.ir.outline import Outline
from fxq.paths import PRIVATE
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph, used_paths
from fxq.runtime.parts import install_parts
from fxq.runtime.state import state_of
from fxq.runtime.whole import become_whole


def _accept_loaded(host: nn.Module, keys: Any) -> None:
    """A whole state holds a folded norm's tensors, and also the layer that they went into."""
    if (view := installed_graph(host)) and not any(PRIVATE in key for key in keys.missing_keys):
        for guard in state_of(view).guards:
            guard.accept_tensors()
        state_of(view).runners = {}


def _settle(view: GraphModule, is_training: bool) -> None:
    state, paths = state_of(view), set(used_paths(view.graph))
    outline, host = state.outline or Outline(), state.guards[0].module
    outline.follow(view.graph)
    calls = (n for n in view.graph.find_nodes(op="call_module") if n.name not in outline.int8)
    left, traced = Counter(n.target for n in calls), Counter(call.path for call in outline.calls)
    for guard in state.guards:
        guard.settle(left[guard.path] >= max(1, traced[guard.path]), None if is_training else paths)
    if (
        any(guard.baked for guard in state.guards)
        and _accept_loaded not in load_hooks_of(host).values()
    ):
        host.register_load_state_dict_post_hook(_accept_loaded)
    install_parts(view)
    if state.rooms is not None:
        become_whole(host, view)


def recompiled(model: nn.Module, is_training: bool = False) -> nn.Module:
    """The last step of any series of passes."""
    for _, graph in list(graphs_in(model)):
        graph.recompile()
        if state_of(graph).guards:
            _settle(graph, is_training)
    return model
