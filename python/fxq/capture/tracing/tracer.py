"""Traces one module, running the example alongside.

A child that cannot be traced is blamed alone: what it recorded is rolled back, and it becomes one
opaque call in its parent's graph.
"""

import contextlib
import dataclasses
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate

from fxq._torch import (
    Args,
    Function,
    Kwargs,
    buffers_of,
    has_hooks,
    is_erased,
    parameters_of,
)
from fxq.capture.tracing.arguments import traced_arguments
from fxq.capture.tracing.base import BaseTracer
from fxq.capture.tracing.context import Context, graph_forward, is_stock_leaf
from fxq.capture.tracing.evaluate import Evaluated, evaluate, guess, is_identity_in_eval
from fxq.capture.tracing.graph_break import GraphBreak
from fxq.capture.tracing.interception import intercepting
from fxq.capture.tracing.outlining import Outliner
from fxq.capture.tracing.proxy import Source, Unknown, ValueProxy
from fxq.capture.tracing.retrace import Retracer
from fxq.capture.tracing.train_mode import DROPOUTS, LiveMode
from fxq.ir import input_guards
from fxq.ir.metadata import Effect, NodeMeta, TensorMeta, meta_of, set_meta
from fxq.ops.vocabulary import batch_norm_of
from fxq.paths import fetch, join
from fxq.runtime.state import state_of
from fxq.tracking.calls import Call, signature_of
from fxq.tracking.snapshot import undone

_CONSTANTS = (type(None), bool, str, torch.dtype)
_VALUES = (
    *_CONSTANTS,
    Tensor,
    int,
    float,
    complex,
    torch.device,
    torch.layout,
    tuple,
    list,
    dict,
    Unknown,
)
_SPLITS = (torch.chunk, torch.split, "chunk", "split")
_LIBRARIES = ("torch", "_operator", "math", "builtins", "fxq")


class Tracer(BaseTracer):
    def __init__(self, context: Context, module: nn.Module, call: Call | None) -> None:
        super().__init__(context, module)
        self.call = call
        self.opaque: set[nn.Module] = set()  # called by the graph, with their Python forward
        self.inlined: set[nn.Module] = set()  # all that the forward calls, but for those
        self.constants: dict[str, Tensor] = {}
        self._state = _state_paths(module)
        self._attributes: dict[int, ValueProxy] = {}
        self._moved: list[tuple[ValueProxy, fx.Node]] = []
        self.mode, self.outliner = LiveMode(self), Outliner(self)

    def capture(self, module: nn.Module) -> fx.Graph:
        """Traces `module`, or raises `GraphBreak` if its own forward cannot be traced."""
        try:
            graph = self.trace(module)
        except Exception as error:
            raise self._graph_break or GraphBreak.of(error) from error
        for node, guard, args in reversed(self._guards):
            last = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
            with graph.inserting_after(last):
                set_meta(graph.call_function(guard, (node, *args)), NodeMeta(meta_of(node).scope))
        for node in graph.nodes:
            set_meta(node, meta_of(node))
        graph.output_node().type = None
        self.inlined -= self.opaque
        return graph

    def create_args_for_root(
        self, root_fn: object, is_module: bool, concrete_args: object = None
    ) -> Any:
        def run() -> Any:
            with (
                intercepting(self, self.mode.watching()),
                self.outliner.watching_reads(),
                self._checked(),
            ):
                call = traced_arguments(self, signature_of(self.root), self.call)
                return self.create_arg(call.on(self._forward_of(self.root, self.root.forward)))

        return run, []

    # ---- Modules

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_stock_leaf(m) or self.context.obstacle(m) is not None

    def _forward_of(self, module: nn.Module, forward: Function) -> Function:
        graph = graph_forward(module)
        guarded = state_of(graph).guards if graph is not None else []
        self.inlined.update(guard.module for guard in guarded if guard.is_bypassed)
        return forward if graph is None else Retracer(self, graph)

    def call_module(self, m: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> object:
        if self.is_paused():
            return forward(*args, **kwargs)
        if m not in (self.submodule_paths or {}):
            self.break_graph(f"calls a {type(m).__name__} that is not one of its submodules")
        self.inlined.add(m)
        trace = partial(self._trace_call, m, forward, args, kwargs)
        return self.outliner.around(self.path_of_module(m), args, kwargs, trace)

    def _trace_call(self, m: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> object:
        if not self.is_leaf_module(m, "") and self._graph_break is None:
            roll_back = self._checkpoint()
            try:
                scope = self.context.index.scope_of(m)
                with self.inside(scope), self._checked(), self.mode.entering(m, args):
                    return super().call_module(m, self._forward_of(m, forward), args, kwargs)
            except (GraphBreak, Exception) as error:
                self.context.graph_breaks[m] = (self._graph_break or GraphBreak.of(error)).reason
                roll_back()
        result = super().call_module(m, forward, args, kwargs)
        by_mode = self.context.graph_breaks.get(m, "").startswith(LiveMode.REASON)
        if by_mode and self._is_idle_in_eval(m, args, kwargs):
            meta = meta_of(result.node)
            meta.only_in_training, meta.effect = True, Effect.PURE
        return result

    def _is_idle_in_eval(self, module: nn.Module, args: Args, kwargs: object) -> bool:
        """Whether tracing it in eval mode only gives back its input, as stochastic depth does."""
        if len(args) != 1 or kwargs or not isinstance(args[0], ValueProxy) or has_hooks(module):
            return False
        roll_back, count = self._checkpoint(), len(self.graph.nodes)
        try:
            with self.mode.as_eval(), self._checked():
                return module.forward(*args) is args[0] and len(self.graph.nodes) == count
        except (GraphBreak, Exception):
            return False
        finally:
            roll_back()

    def _checkpoint(self) -> Callable[[], None]:
        last, opaque = next(iter(reversed(self.graph.nodes)), None), set(self.opaque)
        guard_count, moved_count = len(self._guards), len(self._moved)
        stack, inlined = OrderedDict(self.module_stack), set(self.inlined)
        call_count = len(self.outliner.calls)

        def roll_back() -> None:
            for proxy, node in reversed(self._moved[moved_count:]):
                proxy.node = node
            del self._guards[guard_count:], self._moved[moved_count:]
            self.outliner.roll_back(call_count)
            for node in reversed(self.graph.nodes):
                if node is last:
                    break
                self.graph.erase_node(node)
            self.opaque, self.module_stack, self._graph_break = opaque, stack, None
            self.inlined = inlined

        return roll_back

    # ---- Values

    def getattr(self, attr: str, attr_val: object, parameter_proxy_cache: object) -> object:
        if self.is_paused() or not isinstance(attr_val, Tensor) or id(attr_val) not in self._state:
            return attr_val
        return self._attribute(attr_val)

    def _attribute(self, tensor: Tensor) -> ValueProxy:
        proxy = self._attributes.get(id(tensor))
        if proxy is None or is_erased(proxy.node):
            if id(tensor) not in self._state:
                self._state[id(tensor)] = f"_fxq_constant{len(self.constants)}"
                self.constants[self._state[id(tensor)]] = tensor
            node = self.create_node("get_attr", self._state[id(tensor)], (), {})
            proxy = self._attributes[id(tensor)] = self._proxy(node, Evaluated(tensor))
        return proxy

    def create_arg(self, a: object) -> Any:
        if isinstance(a, ValueProxy):
            self.outliner.note_use(a)
        if isinstance(a, ValueProxy | fx.Node):
            return a.node if isinstance(a, ValueProxy) else a
        if isinstance(a, Tensor):
            return self._attribute(a).node
        is_plain = type(a) in (tuple, list, dict, OrderedDict) or hasattr(a, "_fields")
        is_container = isinstance(a, tuple | list | dict) or dataclasses.is_dataclass(a)
        if self.call is None and is_container and not (is_plain or isinstance(a, torch.Size)):
            self.break_graph(f"builds a {type(a).__name__}, which only an example could check")
        if a is self.mode:
            self.mode.break_graph()
        if isinstance(a, nn.Module):
            self.break_graph("passes a module as an argument")
        if isinstance(a, dict) and type(a) is not dict and not dataclasses.is_dataclass(a):
            items = [tuple(self.create_arg(item)) for item in a.items()]
            return self.create_node("call_function", type(a), (items,), {})
        return super().create_arg(a)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        return set_meta(super().create_node(*args, **kwargs), NodeMeta(self.current_scope))

    def _proxy(self, node: fx.Node, outcome: Evaluated) -> ValueProxy:
        meta, value = meta_of(node), outcome.value
        meta.effect, meta.macs = outcome.effect, outcome.macs
        with self.paused():
            if node.target in _SPLITS and isinstance(value, tuple) and value:
                meta.tensor = TensorMeta.of(value[0])
            elif (
                isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
            ):
                meta.tensor = TensorMeta.of(value)
        return ValueProxy(node, self, value)

    def placeholder(
        self, target: str, default: Any, annotation: Any, example: object
    ) -> ValueProxy:
        if any(isinstance(value, Tensor) or callable(value) for value in default):
            self.break_graph(f"has a default for '{target}' that a graph cannot hold")
        node = self.create_node(
            "placeholder", target, self.create_arg(default), {}, None, annotation
        )
        return self._proxy(node, Evaluated(example))

    def admit(self, proxy: ValueProxy, label: str, fixed: bool = False) -> object:
        """Takes in a value from outside the graph, and guards what Python can tell about it."""
        value, node, proxy._label = proxy._example, proxy.node, label
        if fixed or isinstance(value, _CONSTANTS):
            self.guard(node, input_guards.expect_constant, value, label)
            return value
        if not isinstance(value, _VALUES):
            self.break_graph(f"takes a {type(value).__name__}, which a graph cannot follow")
        if isinstance(value, Unknown | int | float):
            self.guard(node, input_guards.expect_given, label)
        elif isinstance(value, Tensor):
            if node.target is not input_guards.expect_tensor:
                self.guard(node, input_guards.expect_tensor, label)
            tensor = meta_of(node).tensor
            sources = [Source(node, label, len(tensor.shape), tensor.dtype)] if tensor else []
            proxy._sources, proxy._rank_varies = frozenset(sources), False
        else:
            self.guard(node, input_guards.expect_type, type(value).__name__, label)
        return proxy

    # ---- Calls

    def _function(self, kind: str, target: Any) -> Any:
        if kind == "call_method":
            return lambda owner, /, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
        return fetch(self.root, target) if kind == "call_module" else target

    def _is_opaque(self, function: Any, kind: str) -> bool:
        if kind == "call_module":
            return not is_stock_leaf(function) or self.context.obstacle(function) is not None
        # A function of the user's gets here through torch.fx.wrap.
        return kind == "call_function" and inspect.isfunction(function) and (
            function.__module__.partition(".")[0] not in _LIBRARIES
        )  # fmt: skip

    def _run(self, target: Any, function: Any, call: Call, opaque: bool) -> Evaluated:
        if any(isinstance(leaf, Unknown) for leaf in call.leaves()):
            return guess(target, call)
        try:
            with (
                self.paused(),
                undone(self.context.stateful_in(function)) if opaque else contextlib.nullcontext(),
            ):
                outcome = evaluate(function, call)
        except (GraphBreak, Exception) as error:
            self._raise(GraphBreak.of(error))
        return dataclasses.replace(outcome, effect=Effect.UNKNOWN) if opaque else outcome

    def record(
        self, kind: str, target: Any, args: Args, kwargs: Kwargs | None = None
    ) -> ValueProxy:
        """Adds a node, and runs it on the example."""
        if target is F.batch_norm and (norm := self.mode.split_norm):
            holder = self.create_node("get_attr", self.path_of_module(norm), (), {})
            target = batch_norm_of
            args = (args[0], self._proxy(holder, Evaluated(norm)))
            kwargs = {}
        kwargs, function = kwargs or {}, self._function(kind, target)
        follows_mode = target in DROPOUTS and any(a is self.mode for a in (*args, *kwargs.values()))
        if follows_mode:
            args, kwargs = self.mode.eval_arguments(target, Call(args, kwargs))
        inputs: list[ValueProxy] = []
        call = Call(*_examples((args, kwargs), inputs))
        if any(leaf is self.mode for leaf in call.leaves()):
            self.mode.break_graph()
        opaque = self._is_opaque(function, kind)
        outcome = self._run(target, function, call, opaque)
        is_module = kind == "call_module"
        stays = follows_mode or (is_module and (opaque or self.mode.keeps(function)))
        if not stays and is_identity_in_eval(function, call, outcome.value):
            return args[0] if args else next(iter(kwargs.values()))
        node = self.create_node(kind, target, *self.create_arg((args, kwargs)))
        proxy = self._proxy(node, outcome)
        meta_of(node).only_in_training = follows_mode
        meta_of(node).called = self.context.index.scope_of(function) if is_module else None
        self._follow(proxy, inputs, args, function if opaque else None)
        return proxy

    def _follow(self, proxy: ValueProxy, inputs: list[ValueProxy], args: Args, opaque: Any) -> None:
        """Carries what is known about a call's inputs over to its result."""
        node, target = proxy.node, proxy.node.target
        proxy._sources = frozenset().union(*(p._sources for p in inputs))
        squeezes = str(getattr(target, "__name__", target)).startswith("squeeze")
        proxy._rank_varies = squeezes or any(p._rank_varies for p in inputs)
        if opaque is not None:
            proxy._label = f"The result of '{getattr(target, '__name__', target)}'"
            self.opaque.update([opaque] if isinstance(opaque, nn.Module) else [])
        elif target in (operator.getitem, getattr, "get", "pop") and inputs and inputs[0]._label:
            if not isinstance(inputs[0]._example, Tensor | Unknown):
                proxy._label = f"{inputs[0]._label}, item {args[1:2] and args[1]!r},"
        elif meta_of(node).effect is Effect.IN_PLACE and isinstance(args[0], ValueProxy):
            # Later uses of the tensor read this node, as if the model had written `x = x.relu_()`.
            self._moved.append((args[0], args[0].node))
            args[0].node = node

    def create_proxy(
        self, kind: str, target: object, args: Args, kwargs: Kwargs, *_: object, **__: object
    ) -> Any:
        proxy = self.record(kind, target, args, kwargs)
        if not isinstance(proxy, ValueProxy) or any(proxy is arg for arg in args[:1]):
            return proxy
        if proxy._label:
            return self.admit(proxy, proxy._label)
        if not isinstance(proxy._example, _VALUES):
            self.break_graph(
                f"computes a {type(proxy._example).__name__}, which a graph cannot follow"
            )
        return None if proxy._example is None else proxy


def _examples(value: Any, found: list[ValueProxy]) -> Any:
    """Replaces each proxy in `value` by its example, and adds the proxy to `found`."""
    if isinstance(value, ValueProxy):
        found.append(value)
        return value._example
    if type(value) in (tuple, list):
        return type(value)(_examples(item, found) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _examples(item, found)) for key, item in value.items())
    if isinstance(value, tuple | list | dict | slice) and not isinstance(value, torch.Size):
        return map_aggregate(value, lambda item: _examples(item, found))
    return value


def _state_paths(root: nn.Module) -> dict[int, str]:
    paths: dict[int, str] = {}
    for prefix, module in root.named_modules():
        for name, value in {**parameters_of(module), **buffers_of(module), **vars(module)}.items():
            if isinstance(value, Tensor):
                paths.setdefault(id(value), join(prefix, name))
    return paths
