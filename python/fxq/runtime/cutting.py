"""Cuts the slice of a flat graph that one module's call stands for, with floats at its borders.

Modules inside it that have hooks are cut out in turn, and are called as Python would call them.
"""

import inspect
import math
import operator
from collections.abc import Collection
from functools import reduce
from typing import Any

from torch import Tensor, fx, nn

from fxq._torch import Args, Kwargs, without_modes
from fxq.ir.input_guards import GUARDS, bind_placeholders
from fxq.ir.outline import ModuleCall, Value, values_in
from fxq.nn.quantized.base import FloatFormat, FloatWriter, refuse_gradient
from fxq.nn.quantized.bounds import bounds_for
from fxq.nn.quantized.edges import Dequantize, Quantize, RangeCheck
from fxq.paths import PRIVATE, has_children, join
from fxq.runtime.edits import Trust
from fxq.runtime.executor import Executor, function_of
from fxq.runtime.slicing import InseparableError, Slicer, has_placeholder, leading_to


class _WithoutHooks(fx.Interpreter):
    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        if PRIVATE in target:
            return module(*args, **kwargs)
        if not type(module).__module__.startswith("torch.nn.") or has_children(module):
            raise InseparableError
        return type(module).forward(module, *args, **kwargs)


class Slice(nn.Module):
    """A graph that refers to the model's modules directly, wherever they have been moved."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.executor = fx.Graph(), Executor()
        self.borrowed: list[tuple[nn.Module, str, object]] = []

    def is_current(self) -> bool:
        return all(getattr(module, name) is value for module, name, value in self.borrowed)

    def finish(self) -> "Slice":
        self.function, self.code = function_of(self.graph)
        return self

    def forward(self, /, *args: object, **kwargs: object) -> object:
        return self.function(self, *args, **kwargs)

    def run(self, *args: object, **kwargs: object) -> object:
        return (self.executor.forward_of(self) or self.function)(self, *args, **kwargs)

    def observe(self, args: Args, kwargs: Kwargs) -> None:
        """Runs for its observers' sake, beside the real call, so no code of the user's may."""
        bound = inspect.signature(self.function).bind(self, *args, **kwargs)
        _WithoutHooks(self, graph=self.graph).run(initial_env=bind_placeholders(self.graph, bound))


class Doubted(nn.Module):
    """Hands an int8 region floats, which it then computes in, where its ranges may not hold."""

    def __init__(self, quantize: Quantize, trust: Trust, position: int) -> None:
        super().__init__()
        self.quantize, self.trust, self.position = quantize, trust, position

    def forward(self, x: Tensor) -> Tensor:
        if self.position < self.trust.until:
            return self.quantize(x)
        refuse_gradient(x)
        return x.float() * (1 if self.quantize.smoothing is None else self.quantize.smoothing)


def _filled(template: Any, fill: Any) -> Any:
    return fx.node.map_aggregate(
        template, lambda item: fill(item) if isinstance(item, Value) else item
    )


class Cut:
    """Makes the slice of one call. `paths` are the modules in it that must be called.

    If it `is_alone`, its caller is Python code, so it also runs the observers at its borders.
    """

    def __init__(
        self, slicer: Slicer, call: ModuleCall, paths: Collection[str], is_alone: bool, trust: Trust
    ) -> None:
        self.is_alone = is_alone and slicer.counts[call.path] == 1
        self.slicer, self.call, self.slice = slicer, call, Slice()
        self.within = [inner for inner in slicer.calls if paths and call in slicer.ancestors(inner)]
        wanted = [inner for inner in self.within if inner.path in paths]
        self.called = [c for c in wanted if not any(a in wanted for a in slicer.ancestors(c))]
        self.copies: dict[fx.Node, fx.Node] = {}
        self.results: dict[str, fx.Node] = {}  # of the modules that it has called
        self.emitted: set[ModuleCall] = set()
        self.trust, self.position = trust, slicer.calls.index(call)
        self.names: dict[str, str] = {}
        for path in paths:  # a wrapper around a list of modules, or around one of two names
            if not any(inner.path == path for inner in self.within) and not self._is_alias(path):
                raise InseparableError
        self._widen()

    def _is_alias(self, path: str) -> bool:
        holders = self.slicer.holders
        return any(holders.get(inner.path) is holders[path] for inner in self.called)

    def _widen(self) -> None:
        """Calls the neighbours too where a border is fused away, as a conv's with its norm is."""
        slicer = self.slicer
        for call in self.called:  # which grows
            if not call.is_separable:
                raise InseparableError
            inputs, outputs = ({v.name for v in side} for side in (call.inputs(), call.outputs()))
            sources = {slicer.producers.get(name, name) for name in inputs}
            if not outputs or any(slicer.producers.get(name, name) in sources for name in outputs):
                raise InseparableError  # its result cannot be told from its argument
            for name in sorted((inputs | outputs) - slicer.producers.keys()):
                side = ModuleCall.outputs if name in inputs else ModuleCall.inputs
                others = [
                    c for c in self.within if c is not call and name in (v.name for v in side(c))
                ]
                if not any(other in self.called for other in others):
                    self.called.append(self._free_one(others))

    def _free_one(self, calls: list[ModuleCall]) -> ModuleCall:
        around = {outer for call in self.called for outer in self.slicer.ancestors(call)}
        for call in reversed(calls):
            if call not in around and not {*self.called} & {*self.slicer.ancestors(call)}:
                return call
        raise InseparableError

    def _target(self, path: str, as_it_is_now: bool = False) -> str:
        is_traced = path in self.slicer.holders and not as_it_is_now
        holder, rest = (path, "") if is_traced else self.slicer.held(path)
        if holder not in self.names:
            self.names[holder] = f"holder_{len(self.names)}"
            self.slice.add_module(self.names[holder], self.slicer.holders[holder])
        return join(self.names[holder], rest)

    def _convert(self, module: nn.Module, node: fx.Node) -> fx.Node:
        name = f"edge_{len(self.slice.graph.nodes)}"
        self.slice.add_module(name, module)
        return self.slice.graph.call_module(name, (node,))

    def _entry(self, quantize: Quantize, node: fx.Node) -> fx.Node:
        """After a module that it has called, the values may be anything."""
        return self._convert(
            Doubted(quantize, self.trust, self.position) if self.emitted else quantize, node
        )

    def _qparams(self, node: fx.Node) -> tuple[Tensor, bool]:
        found: Any = self.slicer.qparams_of(node)
        self.slice.borrowed.append((*found, qparams := getattr(*found)))
        return qparams, found[0].debug

    def _enter(self, node: fx.Node, floats: fx.Node) -> None:
        """Has a value from outside stand for `node`."""
        if node in self.slicer.int8:
            qparams, debug = self._qparams(node)
            ends = (qparams[2:] - qparams[1]) * qparams[0]
            bounds = bounds_for(float(ends.min()), float(ends.max()), qparams, math.inf)
            with without_modes():
                bounds = bounds.to(qparams.device)
            check = RangeCheck(bounds, "A value that passes between modules")
            floats = self._entry(Quantize(qparams, debug, None, check), floats)
        self.copies[node] = floats

    def _leave(self, value: Value, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            raise InseparableError
        if node not in self.slicer.int8 or value.dtype is None:
            return self.copies[node]
        qparams, debug = self._qparams(node)
        dtype, modules = value.dtype, map(self.slicer.module_of, self.slicer.graph.nodes)
        if writer := next((m for m in modules if isinstance(m, FloatWriter)), None):
            dtype = writer.float_dtype  # which has followed any cast of the model
            self.slice.borrowed.append((writer, "float_dtype", dtype))
        result = FloatFormat(dtype, value.dim_order)
        return self._convert(Dequantize(qparams, result, debug), self.copies[node])

    def _given(self, call: ModuleCall) -> dict[str, fx.Node]:
        observers, producers = self.slicer.observed_by_caller(call), self.slicer.producers
        found = {v.name: producers[v.name] for v in call.inputs() if v.name in producers}
        return {name: observers.get(node, node) for name, node in found.items()}

    def _emit(self, call: ModuleCall) -> None:
        if call in self.emitted:
            return
        self.emitted.add(call)
        given, graph, passed = self._given(call), self.slice.graph, {}
        for value in call.inputs():
            if value.name in given:
                passed[value.name] = self._leave(value, given[value.name])
            else:
                self._emit(next(c for c in self.called if value in c.outputs()))
                passed[value.name] = self.results[value.name]
        args, kwargs = _filled(call.arguments, lambda value: passed[value.name])
        node = graph.call_module(self._target(call.path, as_it_is_now=True), args, kwargs)
        self.position = max(self.position, self.slicer.outline.span(call.path).stop)
        for keys, value in values_in(call.result):
            item = reduce(
                lambda at, key: graph.call_function(operator.getitem, (at, key)), keys, node
            )
            self.results[value.name] = item
            if value.name in self.slicer.producers:
                self._enter(self.slicer.producers[value.name], item)

    def _observed(self, observer: fx.Node | None, node: fx.Node) -> fx.Node:
        if observer is None or not self.is_alone:
            return node
        return self.slice.graph.call_module(self._target(str(observer.target)), (node,))

    def _result(self, value: Value) -> fx.Node:
        node = self.slicer.producer(value)
        return self._observed(self.slicer.writes.get(node), self._leave(value, node))

    def _begin(self) -> set[fx.Node]:
        """Adds the placeholders, and returns the nodes that the result is made of."""
        slicer, call = self.slicer, self.call
        if call.parent < 0:
            if not call.is_separable:
                raise InseparableError
            for node in slicer.graph.find_nodes(op="placeholder"):
                self.copies[node] = self.slice.graph.node_copy(node)
            return set(slicer.graph.output_node().all_input_nodes)
        inputs = [self.slice.graph.placeholder(f"input_{i}") for i in range(len(call.inputs()))]
        outside, nodes = slicer.observed_by_caller(call), slicer.inside(call)
        for value, node in zip(call.inputs(), inputs, strict=True):
            source = slicer.producer(value)
            observer = outside.get(source) or slicer.writes.get(source)
            is_own = observer in nodes and source not in outside
            self._enter(source, node if is_own else self._observed(observer, node))
        self.copies |= {observer: self.copies[source] for source, observer in outside.items()}
        return set(map(slicer.producer, call.outputs()))

    def make(self) -> Slice:
        slicer, graph, ends = self.slicer, self.slice.graph, self._begin()
        names = {value.name: call for call in self.called for value in call.outputs()}
        made = {slicer.producers[name]: c for name, c in names.items() if name in slicer.producers}
        passed = [node for call in self.called for node in self._given(call).values()]
        needed = leading_to([*ends, *passed], {*self.copies, *made})
        if has_placeholder(needed) or any(slicer.unreadable.get(name) in needed for name in names):
            raise InseparableError
        for node in slicer.graph.nodes:
            is_check = node.target in GUARDS and not node.users and node.args[0] in self.copies
            if node in made:
                self._emit(made[node])
            elif node in needed and node in slicer.observers and slicer.counts[self.call.path] > 1:
                self.copies[node] = self.copies[node.all_input_nodes[0]]  # which call is this?
            elif (
                node in needed
                and type(entry := slicer.module_of(node)) is Quantize
                and self.emitted
            ):
                self.copies[node] = self._entry(entry, self.copies[node.all_input_nodes[0]])
            elif node in needed or (is_check and (self.call.parent < 0 or node.args[0] in needed)):
                self.copies[node] = copy = graph.node_copy(node, self.copies.__getitem__)
                if node.op in ("call_module", "get_attr"):
                    copy.target = self._target(str(node.target))
        if len(self.emitted) < len(self.called):
            raise InseparableError
        if self.call.parent < 0:
            graph.node_copy(slicer.graph.output_node(), self.copies.__getitem__)
        else:
            graph.output(_filled(self.call.result, self._result))
        return self.slice.finish()
