"""Lowers a graph: replaces each step of its plan by an int8 module."""

import torch
from torch import Tensor, fx, nn

from fxq.ir.input_guards import expect_codes
from fxq.ir.metadata import meta_of
from fxq.ir.ops import op_of
from fxq.ir.plan import Step
from fxq.nn.quantized.bounds import bounds_for
from fxq.nn.quantized.edges import Dequantize, Quantize, RangeCheck
from fxq.nn.quantized.elementwise import Int8Lookup
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.passes.convert.builders import Lowering, Site, build, float_format
from fxq.passes.convert.fusions import fuse_float_ops
from fxq.passes.graph.constants import drop_unread
from fxq.passes.graph.rewrite import add_guard, call_new_module, home_of, replace_chain
from fxq.passes.plan.patterns import outside_reads
from fxq.passes.plan.ports import set_slot, slots_of
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of, state_of


class Rewriter:
    """What both forms of conversion do alike."""

    def __init__(self, gm: GraphModule, all_qparams: list[Tensor], lowering: Lowering) -> None:
        self.owner, self.all_qparams, self.lowering = gm, all_qparams, lowering
        self.plan = plan_of(gm)
        self.nodes = {node.name: node for node in gm.graph.nodes}
        self.homes: dict[fx.Node, str] = {}

    def insert(self, module: nn.Module, value: fx.Node, verb: str, before: fx.Node) -> fx.Node:
        with self.owner.graph.inserting_before(before):
            return call_new_module(self.owner, f"{value.name}_{verb}", module, (value,), value)

    def guard(self, index: int) -> RangeCheck:
        return RangeCheck()

    def quantize(self, value: fx.Node, edge: int, before: fx.Node) -> fx.Node:
        qparams, smoothing = self.all_qparams[edge].clone(), self.plan.edges[edge].smoothing
        module = Quantize(
            qparams,
            self.lowering.debug,
            None if smoothing is None else smoothing.clone(),
            self.guard(edge),
        )
        return self.insert(module, value, "quantize", before)

    def dequantize(
        self, qdata: fx.Node, edge: int, readers: list[fx.Node], value: fx.Node
    ) -> fx.Node:
        """Makes `readers` take the float that `qdata` stand for, in place of `value`."""
        if not readers:
            return value
        module = Dequantize(
            self.all_qparams[edge].clone(), float_format(value), self.lowering.debug
        )
        node = self.insert(module, qdata, "dequantize", min(readers))
        for reader in readers:
            reader.replace_input_with(value, node)
        return node

    def site(self, step: Step) -> Site:
        nodes = [self.nodes[name] for name in step.nodes]
        # Read now, since earlier steps have replaced some of their inputs.
        ops = [op for node in nodes if (op := op_of(self.owner, node))]
        return Site(self.lowering, self.owner, step, nodes, ops, self.all_qparams)

    def depart(self, sources_are_int8: bool) -> None:
        for departure in self.plan.departures:
            reader = self.nodes[departure.reader]
            value, target = slots_of(reader)[departure.slot], self.all_qparams[departure.target]
            if departure.source is None or not sources_are_int8:
                value = self.quantize(value, departure.target, reader)
            elif departure.source != departure.target:
                # Even between equal qparams, since loading a state_dict may change either.
                source, debug = self.all_qparams[departure.source], self.lowering.debug
                table = Int8Lookup(torch.clone, source, target, debug)
                value = self.insert(table, value, "requantize", reader)
            set_slot(reader, departure.slot, value)

    def finish(self) -> None:
        graph = self.owner.graph
        inputs = graph.find_nodes(op="placeholder")
        for index, node in enumerate(inputs):
            if f"input_grid_{index}" in self.plan.ports:
                with graph.inserting_after(inputs[-1]):
                    arguments = (node, f"Argument '{node.target}'")
                    add_guard(graph, expect_codes, arguments, meta_of(node).scope)
        for name, edge in self.plan.ports.items():
            self.owner.register_buffer(name, self.all_qparams[edge].clone())
            state_of(self.owner).preserved.append(name)
        self.owner.tidy(self.homes)


class _Int8Rewriter(Rewriter):
    def run(self) -> None:
        self._turns = {name: turn for turn, name in enumerate(self.nodes)}
        self._quantized: dict[int, fx.Node] = {}
        for arrival in self.plan.arrivals:
            value = self.nodes[self.plan.edges[arrival.edge].value]
            self.dequantize(
                value, arrival.edge, [self.nodes[n] for n in arrival.float_readers], value
            )
        for step in self.plan.steps:
            self._lower(self.site(step))
        self.depart(sources_are_int8=True)
        fuse_float_ops(self.owner)
        self.finish()

    def guard(self, index: int) -> RangeCheck:
        edge = self.plan.edges[index]
        if not (self.lowering.check_ranges and edge.seen):
            return RangeCheck()
        bounds = bounds_for(
            *edge.seen, self.all_qparams[index] if edge.knows_extremes else None, edge.faintest
        )
        subject = edge.description[0].upper() + edge.description[1:]
        return RangeCheck(bounds, subject, falls_back=not self.plan.has_ports)

    def _operand(self, value: fx.Node, edge: int | None, before: fx.Node) -> fx.Node:
        if edge is None or not self.plan.edges[edge].readers:
            return value
        if edge not in self._quantized:
            self._quantized[edge] = self.quantize(value, edge, before)
        return self._quantized[edge]

    def _lower(self, site: Site) -> None:
        head, last, op, step = site.nodes[0], site.nodes[-1], site.ops[0], site.step
        reads = zip(outside_reads(site.nodes, site.ops, step.is_table), step.inputs, strict=True)
        built = build(site, [self._operand(value, edge, last) for (value, _), edge in reads])
        node = last if built is None else replace_chain(self.owner, site.nodes, *built, at=last)
        meta_of(node).is_int8 = step.output is not None
        if built is None:
            return
        drop_unread(self.owner, [value for value in op.live_state.values() if value])
        if home := home_of(head, op.state.get("weight")):
            self.homes[node] = home
        if isinstance(built[0], WeightedLayer):
            bias, turn = op.state.get("bias"), self._turns[step.nodes[0]]
            self.lowering.floats.taken_over(self.owner, site.weight_use, bias, built[0], turn)


def lower(gm: GraphModule, all_qparams: list[Tensor], lowering: Lowering) -> None:
    _Int8Rewriter(gm, all_qparams, lowering).run()
