"""Finds where each module's call lies in a flat graph, and who observes at its borders."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from torch import fx, nn

from fxq._torch import buffers_of
from fxq.ir.input_guards import expect_dtype, expect_rank
from fxq.ir.outline import ModuleCall, Outline, Value
from fxq.ir.plan import Plan
from fxq.nn.quantized.edges import EntryPoint
from fxq.nn.quantized.elementwise import Int8Lookup
from fxq.nn.quantized.layers import LiveWeights
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.observers.fake_quantize import ACTIVATIONS, summands
from fxq.paths import PRIVATE, fetch
from fxq.runtime.guards import ModuleGuard


class InseparableError(Exception):
    """A border lies inside a fused op, so that Python code has to run there."""


class Slicer:
    """What the slices of one graph share."""

    def __init__(
        self, view: fx.GraphModule, outline: Outline, guards: list[ModuleGuard], plan: Plan
    ) -> None:
        self.outline, self.calls = outline, outline.calls
        self.holders = {guard.path: guard.module for guard in guards} | {"": view}
        self.graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self.graph.output(self.graph.graph_copy(view.graph, copies))
        nodes = {node.name: copy for node, copy in copies.items()}
        edges = dict(enumerate([] if plan.is_lowered else plan.edges))
        observers = {i: nodes[edge.observer] for i, edge in edges.items() if edge.observer in nodes}
        self.observers = set(observers.values())
        steps = (
            step for step in plan.steps if step.output in observers and step.nodes[-1] in nodes
        )
        written = {nodes[step.nodes[-1]]: observers[step.output or 0] for step in steps}
        self.int8 = {nodes[name] for name in nodes.keys() & outline.int8}
        found = {value: nodes[name] for value, name in outline.producers.items() if name in nodes}
        for node in self.graph.find_nodes(op="call_function", target=summands):
            node.target = operator.add
        unfolded = {node: self._unfolded(node) for node in self.observers if node.args[1:]}
        found = {value: unfolded.get(node, node) for value, node in found.items()}
        # The observer of each value that an int8 op will write.
        self.writes = {unfolded.get(node, node): observer for node, observer in written.items()}
        self.unreadable = {
            value: node for value, node in found.items() if not self._is_readable(node)
        }
        self.producers = {
            value: node for value, node in found.items() if value not in self.unreadable
        }
        self.counts = Counter(call.path for call in self.calls)
        targets = {node.target for node in self.graph.nodes}
        self.live = {node.target for node in self.graph.find_nodes(op="call_module")}
        self.fixes_rank, self.fixes_dtype = expect_rank in targets, expect_dtype in targets

    def _unfolded(self, quantizer: fx.Node) -> fx.Node:
        """Takes the activation out of a fake quantizer, since a border may lie between them."""
        with self.graph.inserting_before(quantizer):
            node = self.graph.call_function(ACTIVATIONS[str(quantizer.args[1])], quantizer.args[:1])
        quantizer.args = (node,)
        return node

    def held(self, path: str) -> tuple[str, str]:
        """Splits a path at the innermost module that was traced."""
        holder = path.rpartition(".")[0]
        while holder not in self.holders:
            holder = holder.rpartition(".")[0]
        return holder, path.removeprefix(holder).lstrip(".")

    def module_of(self, node: fx.Node) -> Any:
        if node.op != "call_module":
            return None
        holder, rest = self.held(str(node.target))
        module = fetch(self.holders[holder], rest) if PRIVATE in rest else None
        return module.layer if isinstance(module, LiveWeights) else module

    def _is_readable(self, node: fx.Node) -> bool:
        return not (self._is_scaled(node) or (node in self.int8 and not self.qparams_of(node)))

    def _is_scaled(self, node: fx.Node) -> bool:
        """Whether equalization or smoothing has multiplied the channels of a value."""
        while not isinstance(module := self.module_of(node), WeightedLayer | EntryPoint):
            if node not in self.int8:
                return False
            node = node.all_input_nodes[0]
        name = "smoothing" if isinstance(module, EntryPoint) else "output_gain"
        return buffers_of(module).get(name) is not None

    def qparams_of(self, node: fx.Node) -> tuple[nn.Module, str] | None:
        """Finds the buffer with a uint8 value's qparams. A table has none, but its readers do."""
        while getattr(module := self.module_of(node), "output_grid", None) is None:
            if isinstance(module, Int8Lookup):
                return self._read_with(node)
            node = node.all_input_nodes[0]
        return module, "output_grid"

    def _read_with(self, node: fx.Node) -> tuple[nn.Module, str] | None:
        for user in (user for user in node.users if node in user.args[:2]):
            module = self.module_of(user)
            names = (
                ("input_grid", "a_grid") if user.args[0] is node else ("residual_grid", "b_grid")
            )
            for name in (name for name in names if getattr(module, name, None) is not None):
                return module, name
            only_moves = user in self.int8 and not (module and buffers_of(module))
            if only_moves and (found := self._read_with(user)):
                return found
        return None

    def producer(self, value: Value) -> fx.Node:
        if value.name not in self.producers:
            raise InseparableError
        return self.producers[value.name]

    def ancestors(self, call: ModuleCall) -> list[ModuleCall]:
        found = []
        while call.parent >= 0:
            found.append(call := self.calls[call.parent])
        return found

    def inside(self, call: ModuleCall) -> set[fx.Node]:
        """The nodes that lead from a call's arguments to its result."""
        starts, ends = ({*map(self.producer, side)} for side in (call.inputs(), call.outputs()))
        nodes = leading_to(ends, starts)
        if not (call.is_separable and ends) or starts & ends or has_placeholder(nodes):
            raise InseparableError
        return nodes

    def observed_by_caller(self, call: ModuleCall) -> dict[fx.Node, fx.Node]:
        """The observer of each argument, where that is not the call's own to run.

        Each must see a batch once. It is the call's if nothing outside that reads it.
        """
        given = {self.producers.get(value.name) for value in call.inputs()}
        try:
            nodes, has_part = (
                self.inside(call),
                self.counts[call.path] == 1 and call.path not in self.live,
            )
        except InseparableError:
            nodes, has_part = set(), False
        found: dict[fx.Node, fx.Node] = {}
        for observer in (user for node in given if node for user in node.users):
            if observer in self.observers and (observer in nodes or not nodes):
                source = observer.all_input_nodes[0]
                is_own = has_part and (
                    observer.users.keys() <= nodes or source.users.keys() & nodes != {observer}
                )
                found |= {} if is_own else {source: observer}
        return found

    def is_worth_a_part(self, call: ModuleCall) -> bool:
        """Whether its slice would do anything that its Python code does not."""
        if call.path in self.live:
            return False
        try:
            modules = {node: self.module_of(node) for node in self.inside(call)}
        except InseparableError:
            return False
        if any(isinstance(module, WeightedLayer) for module in modules.values()):
            return self.counts[call.path] == 1  # each call has ranges of its own
        shared = self.observers if self.counts[call.path] > 1 else ()
        is_lowered = not self.observers and bool(self.int8)
        return not is_lowered and any(m is not None and n not in shared for n, m in modules.items())


def leading_to(ends: Iterable[fx.Node], starts: Collection[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found and node not in starts:
            found.add(node)
            pending += node.all_input_nodes
    return found


def has_placeholder(nodes: set[fx.Node]) -> bool:
    return any(node.op == "placeholder" for node in nodes)
