"""Loads the `state_dict` of a model that torch.ao has trained, into one that fxq has prepared.

torch.ao moves each fused norm into its layer, and numbers its fake quantizers in the order of the
graph, with no word of what each one rounds. So this works out where it would have put them.
"""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, fx, nn

from fxq._torch import StateDict, add_load_pre_hook
from fxq.capture.copying import sharing_copy
from fxq.errors import warn
from fxq.ir.metadata import meta_of
from fxq.ir.ops import Op, ops_of
from fxq.ops.neutral.ranges import BOUNDS
from fxq.ops.vocabulary import ELEMENTWISE_KINDS, LAYER_KINDS, Kind
from fxq.passes.prepare.bank import norms_after
from fxq.passes.prepare.simulate import stop_simulating
from fxq.paths import PRIVATE, fetch, join
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of
from fxq.runtime.training import FROZEN

_THEIRS = re.compile(r"(^|\.)(activation_post_process(_\d+)?|weight_fake_quant)\.")
_NUMBERED = re.compile(r"activation_post_process_(\d+)\.(.*)")
_ENDS = ("activation_post_process.min_val", "activation_post_process.max_val")
# The ops that keep their input's observer, by kind and by name, and those that have their own.
_SHARING = (Kind.ACTIVATION, Kind.MAX_POOL, Kind.AVG_POOL, Kind.UPSAMPLE, Kind.SHAPE, Kind.CAT)
_SHARING_NAMES = ("hardtanh", "clamp")
_OWN = (*LAYER_KINDS, *ELEMENTWISE_KINDS, Kind.NORM)
_OWN_NAMES = ("hardswish", "hardsigmoid", "sigmoid", "tanh", "elu", "leaky_relu")
_OWN_CLASSES = (nn.Dropout, nn.LayerNorm, nn.Softmax, nn.PReLU)


def _is_fused(node: fx.Node, ops: dict[fx.Node, Op]) -> bool:
    """Whether torch.ao joins it with the op after it, and so does not observe its result."""
    kind, after = ops[node].type.kind, ops.get(next(iter(node.users), node))
    if len(node.users) != 1 or after is None or kind not in _OWN:
        return False
    return after.type.name == "relu" or (kind in LAYER_KINDS and after.type.kind is Kind.NORM)


def _observed(graph: GraphModule) -> Iterator[tuple[fx.Node, fx.Node | None]]:
    """Each value that torch.ao observes, in its order, and any value whose observer it shares."""
    ops, seen, fused = ops_of(graph), set[fx.Node](), set[fx.Node]()
    for node in graph.graph.nodes:
        op, called = ops.get(node), meta_of(node).called
        is_own = called is not None and issubclass(called.module_type, _OWN_CLASSES)
        is_own |= op is not None and (op.type.kind in _OWN or op.type.name in _OWN_NAMES)
        shares = op is not None and (op.type.kind in _SHARING or op.type.name in _SHARING_NAMES)
        inputs = [n for n in (op.inputs if op else node.all_input_nodes) if meta_of(n).tensor]
        if not (inputs and meta_of(node).tensor and (is_own or shares)):
            continue
        if inputs[0] in fused:
            shares = False
        elif shares and not is_own and inputs[0] not in seen:
            continue  # it stays in float
        for value in inputs:
            if value not in seen and value not in fused:
                seen.add(value)
                yield value, None
        if op is not None and _is_fused(node, ops):
            fused.add(node)
        else:
            seen.add(node)
            yield node, inputs[0] if shares and not is_own else None


def _ranges(model: nn.Module, numbered: dict[int, StateDict]) -> StateDict | None:
    """The state of the model's own fake quantizers, unless theirs are not where they should be."""
    path, graph = next(graphs_in(sharing_copy(model)), ("", None))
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
    slots = list(_observed(graph))
    if len(slots) != len(numbered):
        return None
    theirs = {
        node: numbered[number] for (node, _), number in zip(slots, sorted(numbered), strict=True)
    }
    pairs = ((theirs[node], theirs[source]) for node, source in slots if source is not None)
    if not all(a["scale"].equal(b["scale"]) for a, b in pairs):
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
