"""Alias analysis: which values of a graph can be changed behind their readers' backs.

Most in-place ops overwrite a tensor that nothing reads again, and so mean the same as their
out-of-place forms. The others make every value that may share the tensor's memory *volatile*: it
has to stay a real float tensor, and be read at the moment when the model reads it.
"""

from dataclasses import dataclass, field

from torch import fx

from fxq.ir.metadata import Effect, meta_of
from fxq.ir.ops import Op
from fxq.ops.vocabulary import Kind


@dataclass(eq=False)
class _Memory:
    """Values that may share memory."""

    members: list[fx.Node]
    last_read: int
    is_local: bool  # nothing outside the graph can see it
    changed_at: list[int] = field(default_factory=list)
    is_volatile: bool = False


def _reads_data(reader: fx.Node, value: fx.Node, op: Op | None) -> bool:
    if op is None:
        return True
    takes_only_its_shape = str(reader.target).endswith("_as") and value not in op.inputs
    return op.type.kind is not Kind.METADATA and not takes_only_its_shape


def data_readers(node: fx.Node, ops: dict[fx.Node, Op]) -> list[fx.Node]:
    return [user for user in node.users if _reads_data(user, node, ops.get(user))]


class Aliasing:
    def __init__(self, graph: fx.Graph, ops: dict[fx.Node, Op]) -> None:
        self._position = {node: i for i, node in enumerate(graph.nodes)}
        self._memory: dict[fx.Node, _Memory] = {}
        for node, position in self._position.items():
            effect, inputs = meta_of(node).effect, node.all_input_nodes
            changed = {Effect.PURE: [], Effect.IN_PLACE: inputs[:1], Effect.UNKNOWN: inputs}[effect]
            for memory in (self._memory[value] for value in changed):
                memory.changed_at.append(position)
                unseen = (
                    effect is Effect.IN_PLACE and memory.is_local and memory.last_read <= position
                )
                memory.is_volatile |= not unseen
            reads = [self._position[reader] for reader in data_readers(node, ops)]
            is_local = node.op.startswith("call_") and effect is not Effect.UNKNOWN
            self._memory[node] = _Memory([node], max(reads, default=position), is_local)
            # An op that is not understood may return a view of any input.
            may_be_view = node.op != "output" and (
                node not in ops or ops[node].type.kind in (Kind.SHAPE, Kind.DROPOUT)
            )
            for value in changed or (inputs if may_be_view else []):
                self._join(node, value)

    def _join(self, a: fx.Node, b: fx.Node) -> None:
        small, large = sorted((self._memory[a], self._memory[b]), key=lambda m: len(m.members))
        if small is large:
            return
        large.members += small.members
        large.changed_at += small.changed_at
        large.last_read = max(large.last_read, small.last_read)
        large.is_local &= small.is_local
        large.is_volatile |= small.is_volatile
        self._memory.update(dict.fromkeys(small.members, large))

    def aliases_of(self, values: set[fx.Node]) -> set[fx.Node]:
        return {m for memory in {self._memory[value] for value in values} for m in memory.members}

    def is_volatile(self, value: fx.Node) -> bool:
        return self._memory[value].is_volatile

    def is_changed_in_place(self, value: fx.Node) -> bool:
        return any(meta_of(node).effect is Effect.IN_PLACE for node in self._memory[value].members)

    def changes_between(self, value: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        start, end = self._position[first], self._position[last]
        return any(start < at < end for at in self._memory[value].changed_at)
