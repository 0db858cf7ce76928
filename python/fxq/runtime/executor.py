"""Finds the fastest way to run a graph: a replay once it is converted, and in training less lookup.

The graph and its modules stay what the model is. Either way is passed over while something may be
watching.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxq._torch import (
    CALL,
    GLOBAL_HOOKS,
    HOOKS,
    Function,
    buffers_of,
    children_of,
    forward_from_source,
    has_hooks,
    is_watched,
    parameters_of,
)
from fxq.executor.replay import Replay
from fxq.nn.quantized.base import Int8Module
from fxq.observers.switches import Switched
from fxq.ops import native

_LONGEST_WAIT = 1024  # calls


def python_call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Runs a module's hooks and its forward."""
    return getattr(module, CALL)(*args, **kwargs)


def function_of(graph: fx.Graph) -> tuple[Function, str]:
    """A graph's forward, and its source."""
    code = graph.python_code("self")
    return forward_from_source(code.src, code.globals), code.src


def _replayed(function: Function, source: str) -> Function:
    replay = Replay(function, source)

    def stretch(root: nn.Module, *args: object) -> object:
        result = replay(root, args, {})
        return result[0] if result else function(root, *args)

    return stretch


def _in_stretches(graph: fx.Graph, int8: set[fx.Node]) -> Function:
    """The graph's Python, with one call for each run of int8 modules."""
    outer, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    root = outer.create_node(
        "placeholder", "self", name="_fxq_root"
    )  # fx then adds none of its own
    for is_int8, group in itertools.groupby(list(graph.nodes), int8.__contains__):
        if not is_int8:
            copies.update((node, outer.node_copy(node, copies.__getitem__)) for node in group)
            continue
        nodes, inner = dict.fromkeys(group), fx.Graph()
        inputs = {
            each: None for node in nodes for each in node.all_input_nodes if each not in nodes
        }
        own = {node: inner.placeholder(node.name) for node in inputs}
        own.update((node, inner.node_copy(node, own.__getitem__)) for node in nodes)
        results = [node for node in nodes if node.users.keys() - nodes.keys()]
        inner.output([own[node] for node in results])
        call = outer.call_function(_replayed(*function_of(inner)), (root, *map(copies.get, inputs)))
        copies |= {
            node: outer.call_function(operator.getitem, (call, i)) for i, node in enumerate(results)
        }
    return function_of(outer)[0]


def _replaying(root: Any, int8: set[fx.Node]) -> Function:
    """One op that cannot be replayed does not send all the others to Python."""
    replay = Replay(python_call, root.code)
    in_stretches = functools.cache(functools.partial(_in_stretches, root.graph, int8))

    def forward(root: nn.Module, /, *args: object, **kwargs: object) -> object:
        if result := replay(root, args, kwargs):
            return result[0]
        if not replay.refusal or any(GLOBAL_HOOKS) or has_hooks(root) or "forward" in vars(root):
            return python_call(root, *args, **kwargs)
        return in_stretches()(root, *args, **kwargs)

    return forward


def _along(root: nn.Module, path: str) -> list[Any]:
    """The modules from `root` to `path`, with None for those that are missing."""

    def child(parent: Any, name: str) -> Any:
        return None if parent is None else children_of(parent).get(name)

    return list(itertools.accumulate(path.split("."), child, initial=root))


def _for_training(root: Any) -> tuple[Any, native.Contents]:
    """The graph with its modules and tensors found beforehand, which is much of a small step."""
    graph, copies, found = fx.Graph(), dict[fx.Node, fx.Node](), dict[str, object]()
    graph.output(graph.graph_copy(root.graph, copies))
    hooks, tables = [*GLOBAL_HOOKS, *(vars(root)[name] for name in HOOKS)], list[object]()
    for number, node in enumerate(n for n in graph.nodes if n.op in ("call_module", "get_attr")):
        along = list(itertools.takewhile(lambda m: m is not None, _along(root, node.target)))
        value, rest = along[-1], node.target.split(".")[len(along) - 1 :]
        tables += map(children_of, along[:-1])
        members = (parameters_of(value), buffers_of(value))
        if node.op == "call_module" and isinstance(value, Switched) and not has_hooks(value):
            hooks += (vars(value)[name] for name in HOOKS)
            value = value.quickest_forward()
        elif table := next((t for t in members if len(rest) == 1 and rest[0] in t), None):
            value, rest = table[rest[0]], []
            tables.append(table)
        found[name := f"_fxq_found_{number}"] = value
        node.target = ".".join([name, *rest])
    code = graph.python_code("self")
    forward = forward_from_source(
        re.sub(r"\bself\.(?=_fxq_found_)", "", code.src), code.globals | found
    )
    contents = native.Contents(list({id(table): table for table in hooks + tables}.values()))
    return None if any(hooks) else forward, contents


class Executor:
    """One graph's, until it is recompiled."""

    def __init__(self) -> None:
        # The forward, and the containers that it rests on. Threads swap both at once.
        self.made: tuple[Any, native.Contents] | None = None
        self._calls = self._due = 0

    def forward_of(self, root: Any) -> Callable[..., object] | None:
        """What can stand for a call of `root` just now, if anything."""
        if torch.compiler.is_compiling() or is_watched() or torch.is_autocast_enabled("cpu"):
            return None
        if (state := self.made) is not None and state[1].is_unchanged():
            return state[0]
        # A model that keeps changing waits longer, so that it does not pay on every call.
        self.made, self._calls = None, self._calls + 1
        if self._calls < self._due:
            return None
        self._due = self._calls + min(self._calls, _LONGEST_WAIT)
        self.made = state = self._made_for(root)
        return state[0]

    def _made_for(self, root: Any) -> tuple[Any, native.Contents]:
        paths = {n: _along(root, str(n.target)) for n in root.graph.find_nodes(op="call_module")}
        if any(isinstance(path[-1], Switched) for path in paths.values()):
            return _for_training(root)
        int8 = {node for node, path in paths.items() if isinstance(path[-1], Int8Module)}
        return _replaying(root, int8) if int8 else None, native.Contents([])
