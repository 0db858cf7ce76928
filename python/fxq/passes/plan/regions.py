"""Decides which values are 8-bit.

Conv and linear always run in int8, and regions grow outward from them. A value is 8-bit when its
writer can write int8, all its readers can read int8, and one of them gains by it. Any other op
joins a region only with 8-bit values on both sides. So a region is left through a layer that writes
float directly, and nothing is rounded only to be turned back into float.
"""

import torch
from torch import fx

from fxq.ir.ops import Op
from fxq.passes.graph.aliasing import Aliasing, data_readers
from fxq.passes.plan.patterns import Match
from fxq.passes.plan.ports import Ports


class Regions:
    """Starts from every value that could be 8-bit, and removes values until the rules hold."""

    def __init__(
        self, graph: fx.Graph, ops: dict[fx.Node, Op], matches: list[Match], ports: Ports
    ) -> None:
        self.ops, self.ports, self.aliasing = ops, ports, Aliasing(graph, ops)
        self.match_of = {node: match for match in matches for node in match.nodes}
        writers = (
            m for m in matches if not m.dtypes.is_dynamic and m.dtypes.output_dtype != torch.float32
        )
        self.int8 = {match.nodes[-1] for match in writers} | ports.arriving.keys()
        pending = [node for node in graph.nodes if node in self.int8]
        while pending:
            value = pending.pop()
            if value in self.int8 and value not in ports.arriving and not self._can_be_int8(value):
                self.int8.remove(value)
                pending += [read for read, _ in self.match_of[value].reads()]
                pending += [self.match_of[u].nodes[-1] for u in value.users if u in self.match_of]

    def is_lowered(self, match: Match) -> bool:
        return match.is_layer or match.nodes[-1] in self.int8

    def is_8_bit(self, value: fx.Node) -> bool:
        """Whether readers get int8. A value that arrives so and is then changed is float."""
        return value in self.int8 and not self.aliasing.is_volatile(value)

    def reads_int8(self, reader: fx.Node, value: fx.Node) -> bool:
        match = self.match_of.get(reader)
        if match is None:
            return self.ports.takes_only_int8(reader, value)
        op = self.ops[reader]
        is_operand = value in op.inputs and value not in (match.gate, *op.live_state.values())
        return is_operand and self.is_lowered(match) and not match.dtypes.is_dynamic

    def _gains(self, reader: fx.Node) -> bool:
        # A residual is read in either format, and rounding it pays only inside a region.
        match = self.match_of.get(reader)
        return match is None or reader is match.nodes[0] or match.nodes[-1] in self.int8

    def _can_be_int8(self, value: fx.Node) -> bool:
        writer, readers = self.match_of[value], data_readers(value, self.ops)
        can_write = writer.is_layer or all(
            self.is_8_bit(read) or read is writer.gate for read, _ in writer.reads()
        )
        can_read = all(self.reads_int8(reader, value) for reader in readers)
        return self.is_8_bit(value) and can_write and can_read and any(map(self._gains, readers))
