"""Loads the `state_dict` of a model that torch.ao has trained, into one that fxq has prepared.

torch.ao moves each fused norm into its layer, and numbers its fake quantizers in the order of the
graph, with no word of what each one rounds. So this works out where it would have put them.
"""

import re
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxq._torch import StateDict, add_load_pre_hook
from fxq.capture.copying import set_eval, sharing_copy
from fxq.errors import warn
from fxq.ir.metadata import meta_of
from fxq.ir.ops import Op, ops_of
from fxq.ops.neutral.ranges import BOUNDS
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.passes.prepare.bank import norms_after
from fxq.passes.prepare.simulate import stop_simulating
from fxq.paths import PRIVATE, fetch, join
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of
from fxq.runtime.training import FROZEN

_THEIRS = re.compile(r"(^|\.)(activation_post_process(_\d+)?|weight_fake_quant)\.")
_NUMBERED = re.compile(r"activation_post_process_(\d+)\.(.*)")
_ENDS = ("activation_post_process.min_val", "activation_post_process.max_val")
# The ops that keep their input's observer, by kind and by spelling, and those that have their own.
_SHARING = (Kind.ACTIVATION, Kind.MAX_POOL, Kind.AVG_POOL, Kind.CAT)
_SHARING_CLASSES = (nn.Hardtanh, nn.PixelShuffle, nn.PixelUnshuffle)
_SHARING_CALLS = (
    *(torch.flatten, torch.transpose, torch.squeeze, torch.unsqueeze, torch.narrow, torch.clamp),
    *(F.hardtanh, F.interpolate, F.pixel_shuffle, F.pixel_unshuffle),
    *("contiguous", "clamp", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"),
)
_OWN = (*LAYER_KINDS, Kind.ADD, Kind.MUL, Kind.NORM)
_FIXED_NAMES = ("hardsigmoid", "sigmoid", "tanh")
_OWN_NAMES = ("hardswish", "elu", "leaky_relu", *_FIXED_NAMES)
_OWN_CLASSES = (nn.Dropout, nn.LayerNorm, nn.Softmax, nn.PReLU)


def _is_fused(node: fx.Node, ops: dict[fx.Node, Op]) -> bool:
    """Whether torch.ao joins it with the op after it, and so does not observe its result."""
    kind, after = ops[node].type.kind, ops.get(next(iter(node.users), node))
    if len(node.users) != 1 or after is None or kind not in _OWN:
        return False
    return after.type.name == "relu" or (kind in LAYER_KINDS and after.type.kind is Kind.NORM)


def _observers(graph: GraphModule) -> dict[fx.Node, fx.Node]:
    """For each value that torch.ao observes, in its order, the first that has the same observer."""
    ops, found, fused = ops_of(graph), dict[fx.Node, fx.Node](), set[fx.Node]()
    for node in graph.graph.nodes:
        op, called = ops.get(node), meta_of(node).called
        kind, name = (op.type.kind, op.type.name) if op else (None, "")
        cls = called.module_type if called else object
        is_spelled_so = (
            issubclass(cls, _SHARING_CLASSES) if called else node.target in _SHARING_CALLS
        )
        shares, is_own = kind in _SHARING or is_spelled_so, issubclass(cls, _OWN_CLASSES)
        is_own |= kind in _OWN or name in _OWN_NAMES
        inputs = [n for n in (op.inputs if op else node.all_input_nodes) if meta_of(n).tensor]
        if node in fused or not (inputs and meta_of(node).tensor):
            continue
        if is_own:
            found |= {value: value for value in inputs if value not in found}
            while node in ops and _is_fused(node, ops):
                fused.add(node := next(iter(node.users)))
            found[node] = node
        elif shares:
            joined = {found.setdefault(value, value) for value in inputs}
            first = next(value for value in found if value in joined)
            found = {value: first if own in joined else own for value, own in found.items()}
            found[node] = first
    return found


def _distinct(numbered: dict[int, StateDict]) -> list[StateDict]:
    """A shared observer is saved under each of its names. A fixed one has no range."""
    states = [state for _, state in sorted(numbered.items()) if _ENDS[0] in state]
    by_address = {state[_ENDS[0]].data_ptr(): state for state in states}
    by_value = {tuple(float(state[end].sum()) for end in _ENDS): state for state in states}
    return list((by_address if len(by_address) < len(states) else by_value).values())


def _paired(graph: GraphModule, numbered: dict[int, StateDict]) -> dict[fx.Node, StateDict] | None:
    observers, ops, states = _observers(graph), ops_of(graph), _distinct(numbered)
    firsts = [
        node
        for node in dict.fromkeys(observers.values())
        if node not in ops or ops[node].type.name not in _FIXED_NAMES
    ]
    if len(firsts) != len(states):
        return None
    pairs = dict(zip(firsts, states, strict=True))
    # The result of a batch norm has both signs, so that shows whether the two lists are in step.
    normalized = (node for node in firsts if node in ops and ops[node].type.kind is Kind.NORM)
    if any((pairs[node][_ENDS[0]] >= 0).all() for node in normalized):
        return None
    return {node: pairs.get(first, {}) for node, first in observers.items()}


def _ranges(model: nn.Module, numbered: dict[int, StateDict]) -> StateDict | None:
    """The state of the model's own fake quantizers, unless theirs are not where they should be."""
    set_eval(copy := sharing_copy(model))
    path, graph = next(graphs_in(copy), ("", None))
    if path or graph is None:
        return None
    stop_simulating(graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    edges = [(edge, nodes[edge.observer]) for edge in plan_of(graph).edges if edge.observer]
    sources = {}
    for _, observer in edges:
        observer.replace_all_uses_with(source := observer.all_input_nodes[0])
        graph.graph.erase_node(observer)
        sources[observer] = source
    if (theirs := _paired(graph, numbered)) is None:
        return None
    found, ops = dict[str, Tensor](), ops_of(graph)
    for _, observer in edges:
        given, op = theirs.get(sources[observer], {}), ops.get(sources[observer])
        bounds = BOUNDS.get(op.type.name if op else "", BOUNDS["none"])
        found |= _state_of(fetch(graph, at := str(observer.target)), at, given, bounds)
    return found


def _state_of(
    own: nn.Module, path: str, given: StateDict, bounds: tuple[float, float]
) -> StateDict:
    state, (low, high) = own.state_dict(), map(given.get, _ENDS)
    if low is None or high is None or not low.numel() or not (low <= high).all():
        return {}
    values = {name: given[name].float() for name in ("observer_enabled", "fake_quant_enabled")}
    values |= dict(zip(_ENDS, (low.min().clamp(*bounds), high.max().clamp(*bounds)), strict=True))
    values["activation_post_process.seen"] = torch.ones(())
    if not state.keys() >= {*_ENDS, "activation_post_process.seen"}:
        return {}
    return {join(path, k): v.expand_as(state[k]) for k, v in values.items() if k in state}


def take_torch_ao_state(
    model: nn.Module, fresh: StateDict, state: StateDict, prefix: str, *_: object
) -> None:
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    if any(PRIVATE in name for name in names) or not any("weight_fake_quant." in n for n in names):
        return
    numbered: dict[int, dict[str, Tensor]] = {}
    for name in filter(_THEIRS.search, names):
        value = state.pop(prefix + name)
        if found := _NUMBERED.fullmatch(name):
            numbered.setdefault(int(found[1]), {})[found[2]] = value
    for layer, norm in (
        (str(use.path).rpartition(".")[0], norm) for use, norm in norms_after(model).items()
    ):
        for name in (name for name in names if name.startswith(f"{layer}.bn.")):
            state[prefix + join(norm, name.removeprefix(f"{layer}.bn."))] = state.pop(prefix + name)
    if (ranges := _ranges(model, numbered)) is None:
        warn(
            "The weights and norms of this torch.ao checkpoint are loaded, but its ranges do not "
            "fit torch.ao's default mapping for this graph. Call fxq.calibrate, or train on, to "
            "get new ones."
        )
    ours = {k: v for k, v in model.state_dict().items() if k.endswith((FROZEN, "_enabled"))}
    state.update({prefix + key: value for key, value in (fresh | ours | (ranges or {})).items()})


def accept_torch_ao_states(model: nn.Module, fresh: StateDict) -> None:
    """`fresh` is the state of its quantizers from before they had seen anything."""
    add_load_pre_hook(model, partial(take_torch_ao_state, model, fresh))
