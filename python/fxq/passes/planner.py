"""Writes down what the matches and the regions amount to: edges, steps and reasons."""

from torch import fx

from fxq.backends.config import ObservationType
from fxq.config.qconfig import default_qconfig
from fxq.nn.facts import Effect, facts_of
from fxq.nn.graph_module import GraphModule
from fxq.observers.reading import ObserverFactory, row_quant_max
from fxq.ops.vocabulary import GRID_KEEPING_KINDS, LAYER_KINDS, Kind
from fxq.passes.aliasing import data_readers
from fxq.passes.match import Match, Matcher
from fxq.passes.plan import Arrival, Departure, Edge, LayerReport, Plan, Step, WeightPlan
from fxq.passes.ports import Port, Ports, slots_of
from fxq.passes.regions import Regions


def describe(node: fx.Node) -> str:
    facts = facts_of(node)
    path = facts.owner.module_path
    if facts.called or node.op == "placeholder":
        return repr(path if facts.called else str(node.target))
    return f"{node.name!r} in {path!r}" if path else repr(node.name)


class Planner:
    def __init__(self, graph_module: GraphModule, found: Matcher, ports: Ports) -> None:
        self.owner, self.found, self.ports, self.ops = graph_module, found, ports, found.ops
        self.regions = Regions(graph_module.graph, found.ops, found.matches, ports)
        self.plan = Plan()
        self._written: dict[fx.Node, int] = {}
        self._quantized: dict[fx.Node, list[int]] = {}

    def _add(self, edge: Edge) -> int:
        self.plan.edges.append(edge)
        return len(self.plan.edges) - 1

    # ---- Steps

    def _input_edge(self, value: fx.Node, reader: fx.Node, match: Match) -> int | None:
        if match.dtypes.is_dynamic:
            return None
        if self.regions.is_8_bit(value):
            return self._written[value]
        if reader is not match.nodes[0]:
            return None
        edges, factory = self.plan.edges, facts_of(reader).qconfig.activation
        # Readers of a value that changes each see another tensor.
        known = (
            []
            if self.regions.aliasing.is_volatile(value)
            else self._quantized.setdefault(value, [])
        )
        index = next((i for i in known if edges[i].factory == factory), None)
        if index is None:
            index = self._add(Edge(value.name, f"the input of {describe(reader)}", factory))
            known.append(index)
        edges[index].readers.append(reader.name)
        return index

    def _weight(self, match: Match) -> WeightPlan:
        op, qconfig = match.ops[0], facts_of(match.nodes[0]).qconfig
        # Depthwise kernels widen their weights, and so cannot saturate.
        shape, groups = op.weight_shape(self.owner), op.options.get("groups", 1)
        depthwise = groups > 1 and (shape[0] == groups if op.type.transposed else shape[1] == 1)
        pair_limit = match.dtypes.pair_limit and not depthwise
        return WeightPlan(
            qconfig.weight, pair_limit, op.state.get("weight"), row_quant_max(qconfig.activation)
        )

    def _step(self, match: Match) -> Step:
        head, last = match.nodes[0], match.nodes[-1]
        factory, name = facts_of(head).qconfig.activation, f"the output of {describe(head)}"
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
            keeps = (shares and len(inputs) == 1) or match.ops[0].type.kind in GRID_KEEPING_KINDS
            step.output = inputs[0] if keeps and not match.is_table else None
            if step.output is None:
                step.output = self._add(Edge(last.name, name, factory))
            self._written[last] = step.output
        return step

    # ---- Ports

    def _port_factory(self) -> ObserverFactory:
        qconfigs = filter(None, (facts_of(node).qconfig for node in self.owner.graph.nodes))
        static = (q for q in qconfigs if row_quant_max(q.activation) is None)
        return next(static, default_qconfig).activation

    def _port_edge(self, value: fx.Node, port: Port, readers: list[str]) -> int:
        owner = port.module or self.owner._fxq_scope.module_path or "the model"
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
        facts, match, op = facts_of(node), self.regions.match_of.get(node), self.ops.get(node)
        path = facts.owner.module_path
        if match is not None:
            pattern = "+".join(op.type.name for op in match.ops)
            output = "uint8" if match.nodes[-1] in self.regions.int8 else "float"
            return LayerReport(path, pattern, facts.macs, None, output, match.dtypes.is_dynamic)
        if op is not None:
            return LayerReport(path, op.type.name, facts.macs, self.found.reasons[node])
        target = facts.called.module_type if facts.called else node.target
        reason = (
            "its qconfig is None" if facts.qconfig is None else "fxq has no int8 form of this call"
        )
        return LayerReport(path, getattr(target, "__name__", str(target)), facts.macs, reason)

    def make(self) -> Plan:
        plan, ports = self.plan, self.ports
        for node in self.owner.graph.nodes:
            match, op, facts = self.regions.match_of.get(node), self.ops.get(node), facts_of(node)
            for (reader, slot), port in ports.departing.items():
                if reader is node:
                    plan.departures.append(self._departure(reader, slot, port))
            if node in ports.arriving:
                plan.arrivals.append(self._arrival(node, ports.arriving[node]))
            if match and node is match.nodes[-1] and self.regions.is_lowered(match):
                plan.steps.append(self._step(match))
            is_opaque = node.op == "call_module" and facts.effect is Effect.UNKNOWN
            if op.type.kind in LAYER_KINDS if op else facts.macs and not is_opaque:
                plan.layers.append(self._report(node))
        return plan
