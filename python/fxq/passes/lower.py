"""Applies a plan to a graph: as int8 modules, or as quantize and dequantize around float ops."""

import operator
from collections import defaultdict

import torch
from torch import Tensor, fx, nn

from fxq.capture.normalise import op_of
from fxq.nn import int8
from fxq.nn.facts import facts_of
from fxq.nn.graph_module import GraphModule
from fxq.nn.guards import expect_codes
from fxq.nn.holder import WeightHolder
from fxq.nn.range_guards import CheckedQuantize, FittedQuantize
from fxq.passes.builders import Lowering, Site, build, float_format
from fxq.passes.constants import drop_unread
from fxq.passes.entries import fuse_entry_norms
from fxq.passes.gelu import fuse_gelus
from fxq.passes.match import outside_reads
from fxq.passes.plan import Plan, Step
from fxq.passes.ports import set_slot, slots_of
from fxq.passes.rewrite import add_guard, add_node, call_new_module, home_of, replace_chain


class Rewriter:
    """What both forms of conversion do alike."""

    def __init__(self, graph_module: GraphModule, grids: list[Tensor], lowering: Lowering) -> None:
        self.owner, self.grids, self.lowering = graph_module, grids, lowering
        self.plan: Plan = graph_module._fxq_plan
        self.nodes = {node.name: node for node in graph_module.graph.nodes}
        self.homes: dict[fx.Node, str] = {}

    def insert(self, module: nn.Module, value: fx.Node, verb: str, before: fx.Node) -> fx.Node:
        with self.owner.graph.inserting_before(before):
            return call_new_module(self.owner, f"{value.name}_{verb}", module, (value,), value)

    def quantize(self, value: fx.Node, edge: int, before: fx.Node) -> fx.Node:
        grid, smoothing = self.grids[edge].clone(), self.plan.edges[edge].smoothing
        return self.insert(
            int8.Quantize(grid, self.lowering.debug, smoothing), value, "quantize", before
        )

    def dequantize(self, codes: fx.Node, edge: int, readers: list[fx.Node], value: fx.Node) -> None:
        """Makes `readers` take the float that `codes` stand for, in place of `value`."""
        if readers:
            module = int8.Dequantize(
                self.grids[edge].clone(), float_format(value), self.lowering.debug
            )
            node = self.insert(module, codes, "dequantize", min(readers))
            for reader in readers:
                reader.replace_input_with(value, node)

    def site(self, step: Step) -> Site:
        nodes = [self.nodes[name] for name in step.nodes]
        # Read now, since earlier steps have replaced some of their inputs.
        ops = [op for node in nodes if (op := op_of(self.owner, node))]
        return Site(self.lowering, self.owner, step, nodes, ops, self.grids)

    def depart(self, sources_are_int8: bool) -> None:
        for departure in self.plan.departures:
            reader = self.nodes[departure.reader]
            value, target = slots_of(reader)[departure.slot], self.grids[departure.target]
            if departure.source is None or not sources_are_int8:
                value = self.quantize(value, departure.target, reader)
            elif departure.source != departure.target:
                # Even between equal grids, since loading a state_dict may change either.
                table = int8.table_of(torch.clone, self.grids[departure.source], target)
                value = self.insert(
                    int8.Int8Lookup(table, self.lowering.debug), value, "requantize", reader
                )
            set_slot(reader, departure.slot, value)

    def finish(self) -> None:
        graph = self.owner.graph
        inputs = graph.find_nodes(op="placeholder")
        for index, node in enumerate(inputs):
            if f"input_grid_{index}" in self.plan.ports:
                with graph.inserting_after(inputs[-1]):
                    arguments = (node, f"Argument '{node.target}'")
                    add_guard(graph, expect_codes, arguments, facts_of(node).scope)
        for name, edge in self.plan.ports.items():
            self.owner.register_buffer(name, self.grids[edge].clone())
            self.owner._fxq_preserved.append(name)
        self.owner.tidy(self.homes)


class _Int8Rewriter(Rewriter):
    def run(self) -> None:
        self._turns = {name: turn for turn, name in enumerate(self.nodes)}
        self._quantized: dict[int, fx.Node] = {}
        self._fitted: dict[int | None, fx.Node] = {}  # the grids that are chosen at run time
        self._steps_reading: dict[int | None, list[Step]] = defaultdict(list)
        for step in self.plan.steps:
            for edge in step.inputs:
                self._steps_reading[edge].append(step)
        for arrival in self.plan.arrivals:
            value = self.nodes[self.plan.edges[arrival.edge].value]
            self.dequantize(
                value, arrival.edge, [self.nodes[n] for n in arrival.float_readers], value
            )
        for step in self.plan.steps:
            self._lower(self.site(step))
        self.depart(sources_are_int8=True)
        fuse_entry_norms(self.owner)
        fuse_gelus(self.owner)
        self.finish()

    def _can_take_any_grid(self, edge: int) -> bool:
        steps = self._steps_reading[edge]
        return all(s.weight and s.output is None and edge not in s.inputs[1:] for s in steps)

    def _enter(self, value: fx.Node, index: int, before: fx.Node) -> fx.Node:
        """Quantizes a float value, guarded if calibration may not have seen its like."""
        edge, grid, debug = self.plan.edges[index], self.grids[index].clone(), self.lowering.debug
        if not (self.lowering.check_ranges and edge.is_exposed and edge.seen):
            return self.quantize(value, index, before)
        # A range may be wider than its data, and what lies within it is no surprise.
        ends = (grid[2:] - grid[1]) * grid[0]
        seen = torch.stack([ends[0].clamp(max=edge.seen[0]), ends[1].clamp(min=edge.seen[1])])
        if not self._can_take_any_grid(index):
            checked = CheckedQuantize(grid, seen, debug, edge.description, edge.smoothing)
            return self.insert(checked, value, "quantize", before)
        pair, graph = (
            self.insert(
                FittedQuantize(grid, seen, debug, edge.smoothing), value, "quantize", before
            ),
            self.owner.graph,
        )
        with graph.inserting_before(before):
            codes, self._fitted[index] = (
                add_node(graph, "call_function", operator.getitem, (pair, i), {}, facts_of(pair))
                for i in range(2)
            )
        return codes

    def _operand(self, value: fx.Node, edge: int | None, before: fx.Node) -> fx.Node:
        if edge is None or not self.plan.edges[edge].readers:
            return value
        if edge not in self._quantized:
            self._quantized[edge] = self._enter(value, edge, before)
        return self._quantized[edge]

    def _lower(self, site: Site) -> None:
        head, last, op, step = site.nodes[0], site.nodes[-1], site.ops[0], site.step
        reads = zip(outside_reads(site.nodes, site.ops, step.is_table), step.inputs, strict=True)
        built = build(site, [self._operand(value, edge, last) for (value, _), edge in reads])
        if built is None:
            return
        node = replace_chain(self.owner, site.nodes, *built, at=last)
        if grid := self._fitted.get(step.inputs[0]):
            node.update_kwarg("x_grid", grid)
        drop_unread(self.owner, [value for value in op.live_state.values() if value])
        if home := home_of(head, op.state.get("weight")):
            self.homes[node] = home
        if isinstance(built[0], WeightHolder):
            bias, turn = op.state.get("bias"), self._turns[step.nodes[0]]
            self.lowering.retirement.taken_over(self.owner, site.weight_plan, bias, built[0], turn)


def lower(graph_module: GraphModule, grids: list[Tensor], lowering: Lowering) -> None:
    _Int8Rewriter(graph_module, grids, lowering).run()
