"""Writes down what the matches and the regions amount to: edges, steps and reasons."""

import math
from dataclasses import replace

from torch import fx

from fxq._torch import pre_hooks_of
from fxq.backends.config import ObservationType
from fxq.config.qconfig import default_qconfig
from fxq.ir.metadata import Effect, describe, meta_of, qconfig_of
from fxq.ir.ops import Op
from fxq.ir.plan import Arrival, Departure, Edge, LayerReport, Plan, Step
from fxq.ir.weights import Route, WeightUse
from fxq.observers.reading import Mode, ObserverFactory, mode_of
from fxq.ops.native import LARGE_LAYER
from fxq.ops.vocabulary import QPARAMS_KEEPING_KINDS, WEIGHTED_KINDS, Kind
from fxq.ops.weight_calls import Role
from fxq.passes.graph.aliasing import Aliasing, data_readers
from fxq.passes.plan.channels import Channels
from fxq.passes.plan.patterns import BackendMatches, Match
from fxq.passes.plan.ports import Port, Ports, slots_of
from fxq.passes.plan.regions import Regions
from fxq.passes.plan.weights import plan_use
from fxq.paths import fetch, join, layer_name
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import scope_of, state_of


def _is_opaque(gm: GraphModule, node: fx.Node) -> bool:
    if meta_of(node).effect is not Effect.UNKNOWN:
        return False
    called = fetch(gm, str(node.target)) if node.op == "call_module" else None
    return not isinstance(called, GraphModule)


def _exposed(gm: GraphModule, aliasing: Aliasing) -> set[fx.Node]:
    """The values that depend on Python code, whose branches calibration may not all have taken."""
    graph, hosts = gm.graph, state_of(gm).guards[:1]
    found = {node for node in graph.nodes if _is_opaque(gm, node)}
    # It may also change what it is given.
    found |= aliasing.aliases_of(found)
    if any(scope_of(gm).module_path or pre_hooks_of(h.module) for h in hosts):
        found.update(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


class Planner:
    def __init__(self, gm: GraphModule, found: BackendMatches, ports: Ports) -> None:
        self.owner, self.found, self.ports, self.ops = gm, found, ports, found.ops
        self.channels = Channels(gm, found)
        self.regions = Regions(gm.graph, found.ops, found.matches, ports)
        while self.channels.keep_only(self.regions.int8):
            self.regions = Regions(gm.graph, found.ops, found.matches, ports)
        self.plan, self._exposed = Plan(), _exposed(gm, self.regions.aliasing)
        self._written: dict[fx.Node, int] = {}
        self._quantized: dict[fx.Node, list[int]] = {}

    def _add(self, edge: Edge) -> int:
        self.plan.edges.append(edge)
        return len(self.plan.edges) - 1

    # ---- Steps

    def _input_edge(self, value: fx.Node, reader: fx.Node, match: Match) -> int | None:
        if match.dtypes.is_dynamic or value is match.gate:
            return None
        if self.regions.is_8_bit(value):
            return self._written[value]
        # A residual is read as float, unless it comes from Python code and the sum is rounded.
        needs_guard = value in self._exposed and match.nodes[-1] in self.regions.int8
        if reader is not match.nodes[0] and not needs_guard:
            return None
        edges, factory = self.plan.edges, qconfig_of(match.nodes[0]).activation
        # Readers of a value that changes each see another tensor.
        known = (
            []
            if self.regions.aliasing.is_volatile(value)
            else self._quantized.setdefault(value, [])
        )
        channels = self.channels.entering(value, match) if reader is match.nodes[0] else ()
        alike = (i for i in known if (edges[i].factory, edges[i].channels) == (factory, channels))
        index = next(alike, None)
        if index is None:
            index = self._add(Edge(value.name, f"the input of {describe(reader)}", factory))
            edges[index].channels = channels
            known.append(index)
        edges[index].readers.append(reader.name)
        return index

    def _is_depthwise(self, op: Op) -> bool:
        shape, groups = op.weight_shape(self.owner), op.options.get("groups", 1)
        return groups > 1 and (shape[0] == groups if op.type.transposed else shape[1] == 1)

    def _weight(self, match: Match) -> WeightUse:
        op, qconfig = match.ops[0], qconfig_of(match.nodes[0])
        path, inputs = op.state.get("weight"), op.weight_shape(self.owner)[not op.type.transposed]
        # Depthwise kernels widen their weights, and so cannot saturate.
        pair_limit = match.dtypes.pair_limit and not self._is_depthwise(op)
        use = plan_use(
            Route.GRAPH, Role(op.type.kind.name.lower()), path, qconfig, inputs, pair_limit
        )
        return replace(use, inputs_first=op.type.transposed)

    def _step(self, match: Match) -> Step:
        head, last = match.nodes[0], match.nodes[-1]
        factory, name = qconfig_of(head).activation, f"the output of {describe(head)}"
        inputs = [self._input_edge(value, reader, match) for value, reader in match.reads()]
        step = Step([node.name for node in match.nodes], inputs, None, is_table=match.is_table)
        if match.is_layer:
            step.weight = self._weight(match)
            if add := match.position_of(Kind.ADD):
                value = match.nodes[add - 1].name
                step.inner = self._add(
                    Edge(value, f"{name}, before the add", factory, is_rounded=False)
                )
        if last in self.regions.int8:
            shares = (
                match.entry.observation_type is ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT
            )
            keeps = (shares and len(inputs) == 1) or match.ops[0].type.kind in QPARAMS_KEEPING_KINDS
            step.output = inputs[0] if keeps and not match.is_table else None
            if step.output is None:
                channels = self.channels.written.get(last, ())
                step.output = self._add(Edge(last.name, name, factory, channels=channels))
            self._written[last] = step.output
        return step

    # ---- Ports

    def _port_factory(self) -> ObserverFactory:
        qconfigs = filter(None, (meta_of(node).qconfig for node in self.owner.graph.nodes))
        static = (q for q in qconfigs if mode_of(q.activation) is Mode.STATIC)
        return next(static, default_qconfig).activation

    def _port_edge(self, value: fx.Node, port: Port, readers: list[str]) -> int:
        owner = port.module or scope_of(self.owner).module_path or "the model"
        description = f"{port.name.replace('_grid_', ' ')} of {owner!r}"
        if port.module:
            return self._add(
                Edge(value.name, description, None, readers, port=(port.module, port.name))
            )
        index = self.plan.ports[port.name] = self._add(
            Edge(value.name, description, self._port_factory(), readers)
        )
        return index

    def _arrival(self, value: fx.Node, port: Port) -> Arrival:
        edge = self._written[value] = self._port_edge(value, port, [])
        regions, readers = self.regions, data_readers(value, self.ops)
        floats = [
            r for r in readers if not (regions.is_8_bit(value) and regions.reads_int8(r, value))
        ]
        return Arrival(edge, [reader.name for reader in floats])

    def _departure(self, reader: fx.Node, slot: int | str, port: Port) -> Departure:
        value = slots_of(reader)[slot]
        is_int8 = self.regions.is_8_bit(value) and self.regions.reads_int8(reader, value)
        source = self._written[value] if is_int8 else None
        if source is not None and not port.module:
            target = self.plan.ports[port.name] = source
        else:
            target = self._port_edge(value, port, [reader.name])
        return Departure(reader.name, slot, source, target)

    # ---- Reports

    def _report(self, node: fx.Node) -> LayerReport:
        meta, match, op = meta_of(node), self.regions.match_of.get(node), self.ops.get(node)
        target = meta.called.module_type if meta.called else node.target
        name = op.type.name if op else getattr(target, "__name__", str(target))
        report = LayerReport(meta.owner.module_path, name, meta.macs, node=node.name)
        report.is_excluded = meta.qconfig is None
        if op is None:
            unknown = "fxq has no int8 form of this call"
            report.reason = "its qconfig is None" if report.is_excluded else unknown
            return report
        if (path := op.state.get("weight")) and not meta.called:
            report.name = layer_name(join(scope_of(self.owner).module_path, path))
        report.weights = math.prod(op.weight_shape(self.owner))
        report.float_bytes = meta.tensor.dtype.itemsize if meta.tensor else 4
        if match is None:
            report.reason = self.found.reasons[node]
            report.is_excluded |= self.found.backend._entry_for([op.type]) is None
            return report
        report.pattern = "+".join(op.type.name for op in match.ops)
        report.output = "uint8" if match.nodes[-1] in self.regions.int8 else "float"
        is_large = op.type.kind is Kind.LINEAR and report.weights >= LARGE_LAYER
        report.is_native = is_large or self._is_depthwise(op)
        return report.planned(self._weight(match))

    def make(self) -> Plan:
        plan, ports = self.plan, self.ports
        for node in self.owner.graph.nodes:
            match, op, meta = self.regions.match_of.get(node), self.ops.get(node), meta_of(node)
            for (reader, slot), port in ports.departing.items():
                if reader is node:
                    plan.departures.append(self._departure(reader, slot, port))
            if node in ports.arriving:
                plan.arrivals.append(self._arrival(node, ports.arriving[node]))
            if match and node is match.nodes[-1] and self.regions.is_lowered(match):
                plan.steps.append(self._step(match))
            is_opaque = node.op == "call_module" and meta.effect is Effect.UNKNOWN
            if op.type.kind in WEIGHTED_KINDS if op else meta.macs and not is_opaque:
                plan.layers.append(self._report(node))
        return plan
