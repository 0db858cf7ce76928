"""Plans functional weights: those that Python code passes to `F.linear` or the like.

Each gives way to a tensor subclass, whose kernels take their input's range from the call.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxq.capture.weight_log import Uses
from fxq.errors import ConfigError
from fxq.ir.metadata import Effect, meta_of
from fxq.ir.ops import op_of
from fxq.ir.plan import LayerReport, ModelPlan
from fxq.ir.weights import Route, WeightUse
from fxq.observers.reading import Mode, mode_of
from fxq.ops.native import LARGE_LAYER
from fxq.ops.vocabulary import BY_NAME, OpType
from fxq.ops.weight_calls import Role
from fxq.passes.plan.request import Request
from fxq.passes.plan.weights import plan_use, weight_report
from fxq.paths import fetch, join, layer_name
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.state import plan_of

_STOCK_ROLES = {nn.Linear: Role.LINEAR, nn.Embedding: Role.TABLE}
_STACK_CALLS = (
    *(torch.bmm, torch.matmul, operator.matmul, torch.transpose),
    *("bmm", "matmul", "transpose"),
)


def _is_served(graph: GraphModule, node: fx.Node) -> bool:
    """Whether a tensor subclass can take over this node's weight, which no pattern does."""
    takes_a_stack = node.target in _STACK_CALLS and any(
        value.op == "get_attr" and getattr(fetch(graph, str(value.target)), "ndim", 0) == 3
        for value in node.all_input_nodes
    )
    return takes_a_stack or node.target is F.embedding_bag


def _reads(graph: GraphModule) -> Iterator[tuple[str, fx.Node]]:
    """The path of each tensor that a node computes with, rather than handing it to Python code."""
    for node in graph.graph.nodes:
        if node.op == "call_module" and (op := op_of(graph, node)):
            yield from ((path, node) for path in op.state.values() if path)
        elif meta_of(node).effect is not Effect.UNKNOWN and not _is_served(graph, node):
            stored = (value for value in node.all_input_nodes if value.op == "get_attr")
            yield from ((str(value.target), node) for value in stored if meta_of(node).tensor)


class _GraphUses:
    """What the graphs do with each weight, by its id."""

    def __init__(self, model: nn.Module) -> None:
        self.in_float: set[int] = set()
        self.paths: dict[int, set[str]] = defaultdict(set)
        self.places: dict[int, set[str]] = defaultdict(set)
        for base, graph in graphs_in(model):
            heads = {step.nodes[0] for step in plan_of(graph).steps if step.weight}
            for path, node in _reads(graph):
                key = id(fetch(graph, path))
                self.paths[key].add(join(base, path))
                self.places[key].add(meta_of(node).owner.module_path)
                if node.name not in heads or not getattr(op_of(graph, node), "state", None):
                    self.in_float.add(key)


def _role_of(uses: Uses, owner: nn.Module) -> tuple[Role, bool] | None:
    roles = uses.roles
    if not roles and not getattr(owner, "max_norm", None):
        # The example took another branch, but these have modes that need no data.
        roles = {(role, False) for cls, role in _STOCK_ROLES.items() if type(owner) is cls}
    if roles == {(Role.LINEAR, False), (Role.TABLE, False)}:
        return Role.LINEAR, False
    return next(iter(roles)) if len(roles) == 1 else None


def _op_type(role: Role, weight: Tensor) -> OpType:
    return BY_NAME[f"conv{weight.dim() - 2}d" if role is Role.CONV else role.value]


def _plan(
    request: Request, path: str, owner: nn.Module, weight: Tensor, uses: Uses
) -> WeightUse | None:
    place = path.rpartition(".")[0]
    settings = request.settings_for(place)
    functions = [_op_type(role, weight).spellings[1] for role, _ in uses.roles]
    qconfig = request.qconfig_of(place, functions)
    # A pruned or normed layer's other parameters are only what its weight is computed from.
    is_weight = uses.roles or path.rpartition(".")[2] == "weight"
    found = _role_of(uses, owner) if qconfig and is_weight else None
    if not (qconfig and found):
        return None
    role, inputs_first = found
    entry = settings.backend._entry_for([_op_type(role, weight)])
    is_static = mode_of(qconfig.activation) is Mode.STATIC
    inputs = weight.size(1 if role is Role.CONV else -1 - inputs_first)
    if not (entry and entry.dtype_configs) or (role is Role.CONV and not is_static):
        return None
    pair_limit = entry.dtype_configs[0].pair_limit and (role is Role.LINEAR or inputs > 1)
    use = plan_use(Route.FUNCTIONAL, role, path, qconfig, inputs, pair_limit)
    return replace(use, inputs_first=inputs_first)


def _report(path: str, use: WeightUse, weight: Tensor, macs: int) -> LayerReport:
    report = weight_report(layer_name(path), _op_type(use.role, weight).name, macs, [weight], use)
    is_large = use.role is Role.LINEAR and weight.shape[-2:].numel() >= LARGE_LAYER
    report.is_native |= is_large or (use.role is Role.CONV and weight.size(1) == 1)
    return report


def _agreed(request: Request, plans: dict[str, WeightUse | None]) -> WeightUse | None:
    """Picks the one use of a tied weight, since Python code may reach it by any of its names."""
    found = [use for use in plans.values() if use]
    named = {at: use for at, use in plans.items() if request.has_rule(at.rpartition(".")[0])}
    layouts = {use and use.format.layout for use in named.values()}
    if len(layouts) > 1 or (len(found) < len(plans) and any(named.values())):
        raise ConfigError(
            f"{' and '.join(map(repr, plans))} are one weight that untraced code uses, so they "
            "cannot be rounded differently. Give them the same qconfig."
        )
    return next(iter(named.values()), found[0]) if len(found) == len(plans) else None


def plan_functional_weights(
    model: nn.Module, request: Request, uses: dict[int, Uses], whole: ModelPlan
) -> None:
    graphs = _GraphUses(model)
    scripted = (m for m in model.modules() if isinstance(m, torch.jit.ScriptModule))
    sealed = {id(p) for module in (*request.sealed, *scripted) for p in module.parameters()}
    kept = {key for key, used in uses.items() if used.is_read} | sealed | graphs.in_float
    owners: dict[Tensor, dict[str, nn.Module]] = defaultdict(dict)
    for place, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if id(weight) in uses and id(weight) not in kept and weight.numel():
                owners[weight][join(place, name)] = module
    for weight, by_path in owners.items():
        used, traced = uses[id(weight)], graphs.paths[id(weight)]
        macs = {at: count for at, count in used.macs.items() if at not in graphs.places[id(weight)]}
        untraced = [path for path in by_path if path not in traced]
        if not (macs or untraced):
            continue
        plans = [_plan(request, path, owner, weight, used) for path, owner in by_path.items()]
        if use := _agreed(request, dict(zip(by_path, plans, strict=True))):
            whole.weights.add(use)
            first, *others = untraced or by_path
            whole.layers.append(_report(first, use, weight, sum(macs.values())))
            whole.layers += [_report(path, use, weight, 0) for path in others]
            whole.macs.update({at: max(0, whole.macs.get(at, 0) - n) for at, n in macs.items()})
