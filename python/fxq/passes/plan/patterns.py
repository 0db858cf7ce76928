"""Finds the backend's patterns in a graph."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import fx

from fxq.backends.config import BackendConfig, BackendPatternConfig, DTypeConfig
from fxq.ir.metadata import Effect, TensorMeta, meta_of
from fxq.ir.ops import Op
from fxq.observers.reading import Mode, mode_of
from fxq.ops.vocabulary import ELEMENTWISE_KINDS, LAYER_KINDS, WEIGHTED_KINDS, Kind
from fxq.passes.graph.aliasing import Aliasing, data_readers
from fxq.passes.graph.match import Chain, longest_match

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_LARGEST_TABLE = 16


def outside_reads(
    nodes: list[fx.Node], ops: list[Op], is_table: bool
) -> list[tuple[fx.Node, fx.Node]]:
    """Each tensor that these nodes take from outside, with the node that reads it."""
    pairs = zip(nodes, ops, strict=True)
    reads = [(value, node) for node, op in pairs for value in op.inputs if value not in nodes]
    return reads[:1] if is_table else reads


@dataclass
class Match:
    """Nodes that become one int8 op. Only the last one's value is read outside them.

    They are a chain, or else a table: any elementwise computation on a single tensor.
    """

    nodes: list[fx.Node]
    ops: list[Op]
    entry: BackendPatternConfig
    dtypes: DTypeConfig
    is_table: bool = False
    gate: fx.Node | None = None  # an operand of a product that is read as float

    @property
    def is_layer(self) -> bool:
        return self.ops[0].type.kind in WEIGHTED_KINDS

    def position_of(self, kind: Kind) -> int | None:
        """Where the op of this kind is, among those that follow the first."""
        return next((i for i, op in enumerate(self.ops) if i and op.type.kind is kind), None)

    def reads(self) -> list[tuple[fx.Node, fx.Node]]:
        return outside_reads(self.nodes, self.ops, self.is_table)


def _tensor(node: fx.Node) -> TensorMeta | None:
    tensor = meta_of(node).tensor
    return tensor if tensor and tensor.dtype in _FLOATS else None


class BackendMatches:
    def __init__(self, graph: fx.Graph, ops: dict[fx.Node, Op], backend: BackendConfig) -> None:
        self.ops, self.backend = ops, backend
        self.aliasing = Aliasing(graph, ops)
        self.matches: list[Match] = []
        self.reasons: dict[fx.Node, str] = {}  # why a node starts no match
        self._taken: set[fx.Node] = set()
        # Layers go first, so that they get the adds and activations after them.
        for node in sorted(ops, key=lambda node: ops[node].type.kind not in LAYER_KINDS):
            if node not in self._taken and ops[node].type.kind not in (Kind.METADATA, Kind.NORM):
                self._match_from(node)

    def _is_usable(self, node: fx.Node) -> bool:
        op = self.ops.get(node)
        if op is None or node in self._taken:
            return False
        if not all(map(_tensor, (node, *(() if op.type.kind is Kind.EMBEDDING else op.inputs)))):
            return False
        # Others see what such an op writes, so it has to run as it is.
        return not (meta_of(node).effect is Effect.IN_PLACE and self.aliasing.is_volatile(node))

    def _may_join(self, head: fx.Node, node: fx.Node) -> bool:
        meta = meta_of(node)
        agrees = not meta.excluded and meta.qconfig in (None, meta_of(head).qconfig)
        return agrees and self._is_usable(node)

    def _supported(self, nodes: list[fx.Node], dynamic: bool) -> Match | None:
        ops = [self.ops[node] for node in nodes]
        entry = self.backend._entry_for(op.type for op in ops)
        if entry is None or (dynamic and any(op.type.kind in (Kind.CONV, Kind.ADD) for op in ops)):
            return None
        for dtypes in entry.dtype_configs:
            is_int8 = dtypes.weight_dtype != torch.float32 and (
                dynamic or dtypes.input_dtype != torch.float32
            )
            if is_int8 and dtypes.is_dynamic == dynamic:
                return Match(list(nodes), ops, entry, dtypes)
        return None

    # ---- Chains

    def join(self, match: Match, after: Match) -> None:
        match.nodes, match.ops = match.nodes + after.nodes, match.ops + after.ops
        self.matches = [other for other in self.matches if other is not after]

    def split(self, match: Match, after: Match) -> None:
        del match.nodes[-len(after.nodes) :], match.ops[-len(after.ops) :]
        self.matches.append(after)

    def continues(self, chain: list[fx.Node], node: fx.Node) -> bool:
        """Whether `node` can run as one op with the chain, if its qconfig agrees."""
        before = _tensor(chain[-1])
        after = _tensor(node)
        op = self.ops[node]
        first = self.ops[chain[0]]
        assert before and after
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            return False
        if op.inputs.count(chain[-1]) != 1 or len(op.inputs) != len(op.type.inputs):
            return False
        if op.type.kind is Kind.NORM:
            # A norm scales dimension 1, which must be the one that the layer writes. It is folded
            # where the layer is, so readers of the layer's size can stay.
            return first.can_fold_a_norm and len(before.shape) == first.type.rank + 2
        # Otherwise the whole chain will run where its last node is.
        reads = ((value, reader) for reader in chain for value in reader.all_input_nodes)
        return len(chain[-1].users) == 1 and not any(
            self.aliasing.changes_between(value, reader, node)
            for value, reader in reads
            if value not in chain
        )

    def _chain_from(self, head: fx.Node, dynamic: bool) -> Match | None:
        def continues(chain: Chain, node: fx.Node) -> bool:
            return self._may_join(head, node) and self.continues(chain, node)

        readers = partial(data_readers, ops=self.ops)
        return longest_match(head, readers, partial(self._supported, dynamic=dynamic), continues)

    # ---- Tables

    def _fits_table(self, nodes: list[fx.Node], node: fx.Node) -> bool:
        if not self._may_join(nodes[0], node) or self.ops[node].type.kind not in ELEMENTWISE_KINDS:
            return False
        known = {*nodes, *self.ops[nodes[0]].inputs}
        return known.issuperset(node.all_input_nodes) and self._supported([node], False) is not None

    def _table_from(self, head: fx.Node) -> Match | None:
        """The most nodes that one table can stand for, as all of `x * relu6(x + 3) / 6`."""
        nodes, match = [head], self._supported([head], False)
        if match is None:
            return None
        while True:
            if all(user in nodes for node in nodes[:-1] for user in node.users):
                match.nodes, match.ops = list(nodes), [self.ops[node] for node in nodes]
            users = (user for node in (*self.ops[head].inputs, *nodes) for user in node.users)
            later = [user for user in users if user > nodes[-1] and self._fits_table(nodes, user)]
            if not later or len(nodes) == _LARGEST_TABLE:
                break
            nodes.append(min(later))
        # A lone ReLU is a clamp of the integers, which rounds nothing.
        match.is_table = len(match.nodes) > 1 or match.ops[0].type.kind is not Kind.ACTIVATION
        return match

    def _match_from(self, head: fx.Node) -> None:
        op, qconfig = self.ops[head], meta_of(head).qconfig
        if qconfig is None or not self._is_usable(head):
            unusable = "its input is not a dense floating-point tensor"
            self.reasons[head] = "its qconfig is None" if qconfig is None else unusable
            return
        mode = Mode.WEIGHT_ONLY if op.type.kind is Kind.EMBEDDING else mode_of(qconfig.activation)
        dynamic = mode is not Mode.STATIC  # to a backend, both take and give float
        if mode is Mode.WEIGHT_ONLY and op.live_state:
            self.reasons[head] = "its weight is computed, so there is none to store"
            return
        if op.type.kind in ELEMENTWISE_KINDS and len(set(op.inputs)) == 1:
            match = None if dynamic else self._table_from(head)
        else:
            match = None if op.type.kind is Kind.POINTWISE else self._chain_from(head, dynamic)
        if match is None:
            form = mode.value if dynamic else "int8"
            self.reasons[head] = f"the backend config has no {form} {op.type.name}"
        else:
            self.matches.append(match)
            self._taken.update(match.nodes)
