"""The executor: runs each stretch of int8 modules in one call, with no Python between its ops.

The graph and its modules stay what the model is. An executor is made from them on their first call,
is dropped when they change, and is passed over while something may be watching.
"""

import itertools
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._torch import (
    GLOBAL_HOOKS,
    HOOKS,
    MEMBERS,
    Function,
    buffers_of,
    children_of,
    forward_from_source,
    has_hooks,
    is_watched,
    parameters_of,
)
from fxq.nn.quantized.base import Int8Module
from fxq.observers.switches import Switched
from fxq.ops import native
from fxq.runtime.recording import Symbol, UnrecordableError, on_symbols, program_of

_LONGEST_WAIT = 1024  # calls
_run = torch.ops.fxq_private.run.default


def _is_as_made(module: nn.Module) -> bool:
    state = vars(module)
    has_own_code = any(hasattr(type(module), k) and callable(v) for k, v in state.items())
    return not (has_own_code or any(state[name] for name in HOOKS))


def _is_int8(module: object) -> bool:
    is_ours = isinstance(module, Int8Module) and type(module).__module__.startswith("fxq.")
    return is_ours and not module.debug  # type: ignore[attr-defined]


def _can_be_skipped(module: nn.Module) -> bool:
    has_plain_buffers = all(
        b is None or (type(b) is Tensor and b.is_cpu) for b in buffers_of(module).values()
    )
    is_known = _is_int8(module) or type(module) is nn.Flatten
    return is_known and has_plain_buffers and not children_of(module) and _is_as_made(module)


def _along(root: nn.Module, path: str) -> list[Any]:
    """The modules from `root` to `path`, with None for those that are missing."""

    def child(parent: Any, name: str) -> Any:
        return None if parent is None else children_of(parent).get(name)

    return list(itertools.accumulate(path.split("."), child, initial=root))


def _containers(module: nn.Module) -> Iterator[object]:
    yield (state := vars(module))
    yield from (state[name] for name in (*MEMBERS, *HOOKS))
    yield from (value for value in state.values() if type(value) is list)


class _Stretch:
    """Neighbouring nodes that can be recorded."""

    def __init__(self) -> None:
        self.inputs: dict[fx.Node, Symbol] = {}
        self.made: dict[fx.Node, Any] = {}
        self.callees: dict[fx.Node, Function] = {}

    def add(self, node: fx.Node, module: nn.Module | None) -> bool:
        new = {
            n: Symbol() for n in node.all_input_nodes if n not in self.made and n not in self.inputs
        }
        known = ChainMap[fx.Node, Any](self.made, self.inputs, new)
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        unpacks = node.target is operator.getitem and type(args[0]) is tuple
        if module is None and not (unpacks or node.target is torch.flatten):
            return False
        callee: Any = node.target if module is None else module
        try:
            self.made[node] = (callee if module is None else on_symbols(module).forward)(
                *args, **kwargs
            )
        except (UnrecordableError, TypeError):  # the second is Python's word for the same
            return False
        self.inputs |= new
        self.callees[node] = callee
        return True

    def results(self) -> list[fx.Node]:
        return [node for node in self.made if any(user not in self.made for user in node.users)]

    def function(self) -> Function | None:
        """Makes a function from the values of its inputs to those of its results."""
        results, inputs, callees = self.results(), list(self.inputs), self.callees
        has_int8 = any(map(_is_int8, callees.values()))
        if not has_int8 or not all(isinstance(self.made[node], Symbol) for node in results):
            return None
        made = [y for y in self.made.values() if isinstance(y, Symbol)]
        program, buffers = program_of(
            list(self.inputs.values()), made, [self.made[n] for n in results]
        )

        def node_by_node(given: tuple[Any, ...]) -> list[object]:
            values = dict(zip(inputs, given, strict=True))
            for node, callee in callees.items():
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = callee(*args, **kwargs)
            return [values[node] for node in results]

        def int8_modules(*given: object) -> object:
            for x in given:
                if type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()):
                    return node_by_node(given)
            try:
                return _run(program.id, [*given, *buffers])
            except (IndexError, ValueError):  # a value is far out, or the input is wrong
                pass
            return node_by_node(given)

        return int8_modules


def _stretches(graph: fx.Graph, modules: dict[fx.Node, nn.Module]) -> Iterator[_Stretch]:
    stretch = _Stretch()
    for node in graph.nodes:
        if not stretch.add(node, modules.get(node)):
            yield stretch
            stretch = _Stretch()


def _forward_of(graph: fx.Graph, modules: dict[fx.Node, nn.Module]) -> Function | None:
    functions = {s: f for s in _stretches(graph, modules) if (f := s.function()) is not None}
    if not functions:
        return None
    short, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    owners = {node: stretch for stretch in functions for node in stretch.made}
    for node in graph.nodes:
        if (stretch := owners.get(node)) is None:
            copies[node] = short.node_copy(node, copies.__getitem__)
        elif node is next(iter(stretch.made)):
            call = short.call_function(functions[stretch], tuple(copies[n] for n in stretch.inputs))
            for index, result in enumerate(stretch.results()):
                copies[result] = short.call_function(operator.getitem, (call, index))
    code = short.python_code("self")
    return forward_from_source(code.src, code.globals)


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
        paths = {
            n: path
            for n, path in paths.items()
            if _is_int8(path[-1]) or type(path[-1]) is nn.Flatten
        }
        if not any(_is_int8(path[-1]) for path in paths.values()):
            return None, native.Contents([])
        skipped = [root, *(path[-1] for path in paths.values())]
        found = [*GLOBAL_HOOKS, *(item for module in skipped for item in _containers(module))]
        found += (children_of(parent) for path in paths.values() for parent in path[:-1])
        containers = list({id(container): container for container in found}.values())
        contents = native.Contents(containers)
        if any(GLOBAL_HOOKS) or not _is_as_made(root):
            return None, contents
        modules = {node: path[-1] for node, path in paths.items() if _can_be_skipped(path[-1])}
        return _forward_of(root.graph, modules), contents
