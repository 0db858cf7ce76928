"""Runs parts of a graph at convert time: activation tables, and weights that are computed."""

from typing import Any

import torch
from torch import Tensor, fx

from fxq._torch import is_erased
from fxq.ir.metadata import Effect, NodeMeta, meta_of, set_meta
from fxq.runtime.graph_module import GraphModule
from fxq.tracking.randomness import private_draws

_HERE = "_fxq_device"


class _WithoutHooks(fx.Interpreter):
    """A hook that was added after the trace is the running model's to call."""

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        return type(module).forward(module, *args, **kwargs)


def evaluate(gm: GraphModule, nodes: list[fx.Node], known: dict[fx.Node, object]) -> Any:
    """The value of the last of `nodes`, which read only each other and `known`."""
    interpreter = _WithoutHooks(gm, garbage_collect_values=False)
    interpreter.env = dict(known)
    for node in nodes:
        interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env[nodes[-1]]


def _ancestry(value: fx.Node) -> list[fx.Node] | None:
    """All that `value` is computed from, in order, if that is only the model's own tensors."""
    found, pending = set(), [value]
    while pending:
        node = pending.pop()
        if node not in found:
            changes = (meta_of(user).effect is not Effect.PURE for user in (node, *node.users))
            if node.op == "placeholder" or any(changes):
                return None
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def constant_value(gm: GraphModule, value: fx.Node) -> Tensor | None:
    """What `value` is on every call, or None if it may differ."""
    nodes = _ancestry(value)
    if nodes is None:
        return None
    with private_draws() as draws:
        result = evaluate(gm, nodes, {})
    return None if draws.by_torch else result.detach()


def drop_unread(gm: GraphModule, values: list[fx.Node]) -> None:
    """Removes what only served to compute these values, now that nothing reads them."""
    for value in values:
        for node in reversed((not is_erased(value) and _ancestry(value)) or []):
            if not node.users:
                gm.remove_call(node)


def settle_devices(gm: GraphModule) -> None:
    """A model need not keep a float weight in order to ask where it is. An empty buffer tells."""
    for node in gm.graph.find_nodes(op="call_function", target=getattr):
        if node.args[1] == "device" and (weight := node.all_input_nodes[0]).op == "get_attr":
            gm.register_buffer(_HERE, torch.empty(0, device="cpu"), persistent=False)
            with gm.graph.inserting_before(node):
                here = set_meta(gm.graph.get_attr(_HERE), NodeMeta(meta_of(weight).scope))
            node.replace_input_with(weight, here)
