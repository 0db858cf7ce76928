"""Small edits to a graph that several passes make."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from fxq._torch import Args, Function, Kwargs
from fxq.ir.metadata import Effect, NodeMeta, Scope, TensorMeta, meta_of, set_meta
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule


def module_of(owner: GraphModule, node: fx.Node) -> nn.Module | None:
    return fetch(owner, str(node.target)) if node.op == "call_module" else None


def call_new_module(
    gm: GraphModule, name: str, module: nn.Module, args: tuple[Any, ...], like: fx.Node
) -> fx.Node:
    """Adds a call at the graph's insertion point, whose result is like that of `like`."""
    target = gm.add_private(name, module, meta_of(like).owner.module_path)
    node = gm.graph.create_node("call_module", target, args, name=name)
    return set_meta(node, NodeMeta(meta_of(like).scope, tensor=meta_of(like).tensor))


def replace_chain(
    gm: GraphModule, chain: Sequence[fx.Node], module: nn.Module, args: tuple[Any, ...], at: fx.Node
) -> fx.Node:
    """Puts one call of `module` in place of the chain, before `at`, under the first node's name."""
    graph, head = gm.graph, chain[0]
    with graph.inserting_before(at):
        node = call_new_module(gm, head.name, module, args, head)
    last = meta_of(chain[-1])
    set_meta(
        node,
        dataclasses.replace(
            meta_of(head), tensor=last.tensor, values=last.values, effect=Effect.PURE
        ),
    )
    for old in reversed(chain):
        old.replace_all_uses_with(node)  # inner values may have readers of their size
        gm.remove_call(old)
    gm.take_name(node, head.name)
    return node


def add_node(
    graph: fx.Graph, op: str, target: Any, args: Args, kwargs: Kwargs, like: NodeMeta
) -> fx.Node:
    """Adds a node at the insertion point, in the scope and with the qconfig of `like`."""
    meta = dataclasses.replace(like, called=None, effect=Effect.PURE, macs=0, values=())
    return set_meta(graph.create_node(op, target, args, kwargs), meta)


def add_guard(graph: fx.Graph, guard: Function, args: tuple[object, ...], scope: Scope) -> None:
    add_node(graph, "call_function", guard, args, {}, NodeMeta(scope))


def read_attribute(gm: GraphModule, path: str | None, scope: Scope) -> fx.Node | None:
    if path is None:
        return None
    meta = NodeMeta(scope, tensor=TensorMeta.of(fetch(gm, path)))
    return add_node(gm.graph, "get_attr", path, (), {}, meta)


def first_argument(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs["input"]


def bypass(gm: GraphModule, node: fx.Node) -> None:
    """Removes a call that returns its first argument."""
    node.replace_all_uses_with(first_argument(node))
    gm.remove_call(node)


def home_of(node: fx.Node, weight_path: str | None = None) -> str | None:
    """Where the user would look for what replaces this node."""
    if node.op == "call_module":
        return str(node.target)
    owner, _, name = (weight_path or "").rpartition(".")
    return owner if owner and name == "weight" else None
