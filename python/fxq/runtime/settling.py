"""Brings a model's guards, parts and class up to date with its graphs, after passes have run."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from fxq._torch import BatchNorm, StateDict, add_load_pre_hook, load_hooks_of
from fxq.ir.outline import Outline
from fxq.nn.quantized.edges import EntryPoint
from fxq.paths import PRIVATE, fetch
from fxq.runtime.graph_module import GraphModule, graphs_in, installed_graph, used_paths
from fxq.runtime.guards import ModuleGuard
from fxq.runtime.parts import install_parts
from fxq.runtime.slicing import leading_to
from fxq.runtime.state import state_of
from fxq.runtime.whole import become_whole

_CHECKSUMS = "_fxq_checksums"


def _baking(host: nn.Module) -> list[ModuleGuard]:
    view = installed_graph(host)
    return [] if view is None else [guard for guard in state_of(view).guards if guard.baked]


def _save_checksums(host: nn.Module, state: StateDict, prefix: str, _: object) -> None:
    """They tell whoever loads it whether a norm is still the one that was folded."""
    if guards := _baking(host):
        state[prefix + _CHECKSUMS] = torch.tensor(
            [guard.checksums for guard in guards], device="cpu"
        )


def _load_checksums(host: nn.Module, state: StateDict, prefix: str, *_: object) -> None:
    saved, guards = state.pop(prefix + _CHECKSUMS, None), _baking(host)
    fits = saved is not None and len(saved) == len(guards) and not saved.is_meta
    state_of(host).loaded_checksums = saved.tolist() if saved is not None and fits else None


def _accept_loaded(host: nn.Module, keys: Any) -> None:
    """A state with no checksums is taken at its word, if it has all of our modules."""
    if (view := installed_graph(host)) and not any(PRIVATE in key for key in keys.missing_keys):
        saved = state_of(host).loaded_checksums
        for index, guard in enumerate(_baking(host)):
            guard.accept_tensors()
            guard.checksums = guard.checksums if saved is None else tuple(saved[index])
        state_of(view).runners = {}


def _before_ranges(view: GraphModule) -> set[fx.Node]:
    """The float nodes whose results a converted graph's ranges were calibrated on."""
    calls = view.graph.find_nodes(op="call_module")
    return leading_to((n for n in calls if isinstance(fetch(view, str(n.target)), EntryPoint)), ())


def _settle(view: GraphModule, is_training: bool) -> None:
    state = state_of(view)
    outline, host = state.outline or Outline(), state.guards[0].module
    outline.follow(view.graph)
    fixed = (
        {node.name for node in _before_ranges(view)} | {*outline.int8} if state.outline else set()
    )
    free = [
        n for n in view.graph.nodes if n.op in ("call_module", "get_attr") and n.name not in fixed
    ]
    left = Counter(str(node.target) for node in free if node.op == "call_module")
    paths, traced = {str(node.target) for node in free}, Counter(c.path for c in outline.calls)
    called = set(used_paths(view.graph))
    for guard in state.guards:
        # Rounding a weight for training takes in the settings of the norm after it.
        is_simulated = is_training and isinstance(guard.module, BatchNorm)
        is_live = left[guard.path] >= max(1, traced[guard.path]) and not is_simulated
        # Convert itself changes or replaces these.
        is_live |= guard.path in called and (
            isinstance(guard.module, nn.RNNBase) or not guard.is_bypassed
        )
        guard.settle(is_live, None if is_training else paths)
    if _baking(host) and _accept_loaded not in load_hooks_of(host).values():
        host.register_state_dict_post_hook(_save_checksums)
        add_load_pre_hook(host, partial(_load_checksums, host))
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
