"""Decides which edges are 8-bit.

Conv and linear always run in int8, and regions grow outward from them. An edge is 8-bit when its
writer can write int8, all its readers can read int8, and one of them gains by it. Any other op
joins a region only with 8-bit edges on both sides. So a region is always left through a layer that
writes float directly, and nothing is rounded only to be turned back into float.
"""

import torch
from torch import Tensor, fx

from fxq.backends.config import ObservationType
from fxq.capture.normalise import normalise
from fxq.nn.facts import Effect, facts_of
from fxq.nn.graph_module import GraphModule
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.passes.aliasing import Aliasing, data_readers
from fxq.passes.match import Match
from fxq.passes.plan import Edge, LayerReport, Plan, Step, WeightPlan

# These only select among their input's codes, so they keep its grid whatever the backend says.
_KEEPS_GRID = (Kind.MAX_POOL, Kind.SHAPE, Kind.ACTIVATION)


def describe(node: fx.Node) -> str:
    facts = facts_of(node)
    path = facts.owner.module_path
    if facts.called or node.op == "placeholder":
        return repr(path if facts.called else str(node.target))
    return f"{node.name!r} in {path!r}" if path else repr(node.name)


class Planner:
    def __init__(self, graph_module: GraphModule, matches: list[Match]) -> None:
        self.graph, self.ops = graph_module.graph, normalise(graph_module)
        self.owner = graph_module
        self.aliasing = Aliasing(self.graph, self.ops)
        self.match_of = {node: match for match in matches for node in match.nodes}
        self.int8 = self._int8_values(matches)
        self.plan = Plan()
        self._written: dict[fx.Node, int] = {}
        self._quantized: dict[fx.Node, list[int]] = {}

    def _int8_values(self, matches: list[Match]) -> set[fx.Node]:
        """Starts from every edge that could be 8-bit, and removes edges until the rules hold."""
        int8 = {m.nodes[-1] for m in matches if m.dtypes.output_dtype != torch.float32}
        pending = [node for node in self.graph.nodes if node in int8]
        while pending:
            value = pending.pop()
            if value in int8 and not self._can_be_int8(value, int8):
                int8.remove(value)
                pending += [read for read, _ in self.match_of[value].reads()]
                pending += [self.match_of[u].nodes[-1] for u in value.users if u in self.match_of]
        return int8

    def _can_be_int8(self, value: fx.Node, int8: set[fx.Node]) -> bool:
        writer = self.match_of[value]
        if self.aliasing.is_volatile(value):
            return False
        if not writer.is_layer and not all(read in int8 for read, _ in writer.reads()):
            return False
        gains = False
        for reader in data_readers(value, self.ops):
            match = self.match_of.get(reader)
            if match is None or not (match.is_layer or match.nodes[-1] in int8):
                return False
            # A residual is read in either format, and rounding it pays only inside a region.
            gains |= reader is match.nodes[0] or match.nodes[-1] in int8
        return gains

    def _new_edge(self, value: fx.Node, description: str, match: Match) -> int:
        factory = facts_of(match.nodes[0]).qconfig.activation
        self.plan.edges.append(Edge(value.name, description, factory))
        return len(self.plan.edges) - 1

    def _input_edge(self, value: fx.Node, reader: fx.Node, match: Match) -> int | None:
        if value in self.int8:
            return self._written[value]
        if reader is not match.nodes[0]:
            return None
        volatile, edges = self.aliasing.is_volatile(value), self.plan.edges
        known = self._quantized.setdefault(value, [])
        factory = facts_of(reader).qconfig.activation
        index = next((i for i in known if edges[i].factory == factory and not volatile), None)
        if index is None:
            index = self._new_edge(value, f"the input of {describe(reader)}", match)
            known.append(index)
        edges[index].readers.append(reader.name)
        return index

    def _step(self, match: Match, origins: dict[str, tuple[str, Tensor]]) -> Step:
        head, last, op = match.nodes[0], match.nodes[-1], match.ops[0]
        inputs = [self._input_edge(value, reader, match) for value, reader in match.reads()]
        step = Step([node.name for node in match.nodes], inputs, None)
        if match.is_layer:
            path, gain = origins.get(head.name, (str(op.state["weight"]), None))
            # Depthwise kernels widen their weights, and so cannot saturate.
            depthwise = op.weight(self.owner).size(1) == 1 and op.options.get("groups", 1) > 1
            pair_limit = match.dtypes.pair_limit and not depthwise
            step.weight = WeightPlan(facts_of(head).qconfig.weight, pair_limit, path, gain)
            if match.position_of(Kind.ADD):
                step.inner = self._new_edge(
                    head, f"the output of {describe(head)}, before the add", match
                )
        if last in self.int8:
            shares = (
                match.entry.observation_type is ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT
            )
            step.output = inputs[0] if shares or op.type.kind in _KEEPS_GRID else None
            if step.output is None:
                step.output = self._new_edge(last, f"the output of {describe(head)}", match)
            self._written[last] = step.output
        return step

    def _report(self, node: fx.Node, reasons: dict[fx.Node, str]) -> LayerReport:
        facts, match, op = facts_of(node), self.match_of.get(node), self.ops.get(node)
        path = facts.owner.module_path
        if match is not None:
            output = "uint8" if match.nodes[-1] in self.int8 else "float"
            return LayerReport(
                path, "+".join(op.type.name for op in match.ops), facts.macs, None, output
            )
        if op is not None:
            return LayerReport(path, op.type.name, facts.macs, reasons[node])
        target = facts.called.module_type if facts.called else node.target
        reason = (
            "its qconfig is None" if facts.qconfig is None else "fxq has no int8 form of this call"
        )
        return LayerReport(path, getattr(target, "__name__", str(target)), facts.macs, reason)

    def make(self, reasons: dict[fx.Node, str], origins: dict[str, tuple[str, Tensor]]) -> Plan:
        for node in self.graph.nodes:
            match, op, facts = self.match_of.get(node), self.ops.get(node), facts_of(node)
            if match and node is match.nodes[-1] and (match.is_layer or node in self.int8):
                self.plan.steps.append(self._step(match, origins))
            is_opaque = node.op == "call_module" and facts.effect is Effect.UNKNOWN
            if op.type.kind in LAYER_KINDS if op else facts.macs and not is_opaque:
                self.plan.layers.append(self._report(node, reasons))
        return self.plan
