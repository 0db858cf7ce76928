"""Makes a graph simulate its int8 form for quantization-aware training, and undoes that."""

import dataclasses
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxq._torch import buffers_of
from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning
from fxq.ir.metadata import Effect, NodeMeta, describe, device_of, meta_of, set_meta
from fxq.ir.ops import Op, known_op, norm_path, ops_of
from fxq.ir.plan import Step
from fxq.ir.weights import WeightUse
from fxq.nn.qat import FakeQuantizeWeight, NormArguments, round_input, round_like
from fxq.observers.fake_quantize import ACTIVATIONS, FakeQuantize, summands
from fxq.observers.reading import Mode, learns_scale
from fxq.ops.vocabulary import QPARAMS_KEEPING_KINDS, Kind, batch_norm_of
from fxq.passes.graph.aliasing import Aliasing
from fxq.passes.graph.constants import constant_value
from fxq.passes.graph.match import Chain, Fusion, fuse
from fxq.passes.graph.rewrite import (
    add_node,
    bypass,
    call_new_module,
    first_argument,
    read_attribute,
)
from fxq.paths import fetch
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of

_SUMS = (operator.add, operator.iadd, torch.add)


def _values(gm: GraphModule, arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: fetch(gm, str(node.target)))


def _only_selects(op: Op) -> bool:
    if op.type.kind is Kind.UPSAMPLE:
        return op.options["mode"].startswith("nearest")
    return op.type.kind in QPARAMS_KEEPING_KINDS and op.type.name != "relu6"


class _Simulation:
    def __init__(self, gm: GraphModule) -> None:
        self.owner, self.graph = gm, gm.graph
        self.plan = plan_of(gm)
        self.ops = ops_of(gm)
        self.nodes = {node.name: node for node in self.graph.nodes}
        # The user's own kinds of fake quantizer are called with their input alone.
        self.quantizers = {
            index: self.nodes[edge.observer]
            for index, edge in enumerate(self.plan.edges)
            if edge.observer and self._is_stock(self.nodes[edge.observer])
        }

    def _is_stock(self, node: fx.Node) -> bool:
        return type(fetch(self.owner, str(node.target))).forward is FakeQuantize.forward

    def _read(self, path: str, like: fx.Node) -> fx.Node:
        return add_node(self.graph, "get_attr", path, (), {}, NodeMeta(meta_of(like).scope))

    def _norm(self, step: Step) -> Any:
        node = self.nodes[step.nodes[:2][-1]]
        op = self.ops[node]
        if op.type.kind is not Kind.NORM:
            return None
        path = norm_path(node)
        state = [read_attribute(self.owner, p, meta_of(node).scope) for p in op.state.values()]
        return *state, op.options["eps"], self._read(f"{path}.training", node) if path else False

    def _weight_quantizer(
        self, head: fx.Node, use: WeightUse, norm: NormArguments | None
    ) -> FakeQuantizeWeight:
        op, stored = self.ops[head], head.args[1]
        assert isinstance(stored, fx.Node)
        weight = fetch(self.owner, use.path) if use.path else constant_value(self.owner, stored)
        like = torch.ones(op.weight_shape(self.owner)) if weight is None else weight.detach()
        groups = op.transposed_groups
        module = FakeQuantizeWeight(use, groups, like, describe(head))
        # A weight that changes from call to call gets a new scale on each, after convert too.
        is_learnable = isinstance(use.format, Int8Format) and not use.is_embedding
        if weight is not None and is_learnable and learns_scale(use.int8_format.observer):
            module.learn_scale(like, _values(self.owner, norm))
        return module.to(device_of(stored))

    def round_weights(self, step: Step, use: WeightUse) -> None:
        """The layer is spelled as `function(x, weight, bias)`, or has no bias at all."""
        head = self.nodes[step.nodes[0]]
        source = None if step.output is None else self.quantizers.get(step.inputs[0])  # type: ignore[arg-type]
        with self.graph.inserting_before(head):
            norm = self._norm(step)
            args = (*(*head.args, None)[1:3], norm, source and self._read(str(source.target), head))
            module = self._weight_quantizer(head, use, norm)
            pair = call_new_module(self.owner, f"{head.name}_weight", module, args, head)
            for index in range(len(head.args[1:3])):
                item = self.graph.call_function(operator.getitem, (pair, index))
                head.update_arg(1 + index, set_meta(item, NodeMeta(meta_of(head).scope)))
            if use.mode is Mode.DYNAMIC:
                arguments = (head.args[0], self._read(str(pair.target), head))
                like = NodeMeta(meta_of(head).scope, tensor=meta_of(first_argument(head)).tensor)
                head.update_arg(
                    0, add_node(self.graph, "call_function", round_input, arguments, {}, like)
                )
        use.fake_quantizer = pair.name

    def round_again(self, step: Step) -> None:
        """Rounds after an op that keeps its input's qparams, but makes values of its own."""
        last = self.nodes[step.nodes[-1]]
        source, op = self.quantizers.get(step.output), self.ops[last]  # type: ignore[arg-type]
        if source is None or step.output not in step.inputs or _only_selects(op):
            return
        with self.graph.inserting_after(last):
            node = add_node(self.graph, "call_function", round_like, (), {}, meta_of(last))
        last.replace_all_uses_with(node)
        with self.graph.inserting_before(node):
            node.args = (last, self._read(str(source.target), last))

    def fold_activations(self, steady: set[fx.Node]) -> None:
        """Lets a fake quantizer apply the ReLU before it, in the same pass over the data."""
        edges = {node: self.plan.edges[index] for index, node in self.quantizers.items()}

        def applies(_: GraphModule, chain: Chain) -> bool:
            return chain[1] in edges and chain[0] in steady

        def fold(owner: GraphModule, chain: Chain) -> None:
            (value, quantizer), edge = chain, edges[chain[1]]
            edge.activation = self.ops[value].type.name
            # It takes the ReLU's place and name, by which the plan knows it.
            value.prepend(quantizer)
            quantizer.args = (first_argument(value), edge.activation)
            set_meta(quantizer, dataclasses.replace(meta_of(value), effect=Effect.PURE))
            owner.remove_call(value)
            quantizer.name = edge.observer = value.name

        fuse(self.owner, [Fusion([[Kind.ACTIVATION], [FakeQuantize]], applies, fold)])

    def fold_sums(self, steady: set[fx.Node]) -> None:
        """Lets a fake quantizer add the residual too. `steady` are the values that never change."""
        for quantizer in self.quantizers.values():
            total = quantizer.all_input_nodes[0]
            is_sum = total.op == "call_function" and total.target in _SUMS and not total.kwargs
            has_two = len(total.args) == len(total.all_input_nodes) == 2
            if is_sum and has_two and total in steady and len(total.users) == 1:
                total.append(quantizer)
                total.target = summands


def simulate_int8(gm: GraphModule) -> None:
    simulation = _Simulation(gm)
    aliasing = Aliasing(gm.graph, simulation.ops)
    steady = {node for node in gm.graph.nodes if not aliasing.is_volatile(node)}
    simulation.fold_activations(steady)
    simulation.fold_sums(steady)
    for step in plan_of(gm).steps:
        if step.weight:
            simulation.round_weights(step, step.weight)
        else:
            simulation.round_again(step)
    gm.tidy({})


def _restore_activations(gm: GraphModule, nodes: dict[str, fx.Node]) -> None:
    graph = gm.graph
    for edge in (edge for edge in plan_of(gm).edges if edge.activation):
        quantizer = nodes[edge.observer]
        with graph.inserting_before(quantizer):
            node = graph.call_function(ACTIVATIONS[edge.activation], quantizer.args[:1])
        set_meta(node, meta_of(quantizer))
        node.name, quantizer.name = quantizer.name, node.name
        quantizer.args, edge.observer, edge.activation = (node,), quantizer.name, ""


def _restore_smoothing(gm: GraphModule, nodes: dict[str, fx.Node]) -> None:
    """Where a layer writes the value, its own gain has the factors."""
    for edge in (edge for edge in plan_of(gm).edges if edge.readers and edge.observer):
        quantizer = fetch(gm, str(nodes[edge.observer].target))
        if isinstance(quantizer, FakeQuantize) and "factors" in buffers_of(quantizer):
            edge.smoothing = quantizer.get_buffer("factors").flatten()


def _restore_weights(gm: GraphModule, head: fx.Node, pair: Any) -> Tuning | None:
    module, items = fetch(gm, pair.target), list(pair.users)
    stored, bias, norm, _ = pair.args
    head.args = (head.args[0], stored, bias, *head.args[3:])[: len(head.args)]
    for node in (*items, pair):
        gm.remove_call(node)
    is_read = stored.op == "get_attr"
    weight = _values(gm, stored) if is_read else constant_value(gm, stored)
    return None if weight is None else module.trained(weight, _values(gm, norm))


def _spell_out_norm(gm: GraphModule, node: fx.Node) -> None:
    """Makes a norm a function call, so that the converted model needs nothing of its class."""
    op = known_op(gm, node)
    with gm.graph.inserting_before(node):
        state = [read_attribute(gm, p, meta_of(node).scope) for p in op.state.values()]
    node.target, node.args = F.batch_norm, (node.args[0], *state, False, 0.0, op.options["eps"])


def stop_simulating(gm: GraphModule) -> None:
    """Leaves only the observers, and notes in each weight's use how training rounded it."""
    nodes = {node.name: node for node in gm.graph.nodes}
    _restore_smoothing(gm, nodes)
    for node in nodes.values():
        if node.target is summands:
            node.target = operator.add
        elif node.target in (round_like, round_input):
            bypass(gm, node)
    _restore_activations(gm, nodes)
    for step in plan_of(gm).steps:
        if step.weight and step.weight.fake_quantizer:
            head, pair = nodes[step.nodes[0]], nodes[step.weight.fake_quantizer]
            step.weight.tuning = _restore_weights(gm, head, pair)
    for node in gm.graph.find_nodes(op="call_function", target=batch_norm_of):
        _spell_out_norm(gm, node)
