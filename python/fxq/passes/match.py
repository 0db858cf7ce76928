"""Finds the backend's patterns in a graph."""

from dataclasses import dataclass

import torch
from torch import fx

from fxq.backends.config import BackendConfig, BackendPatternConfig, DTypeConfig
from fxq.capture.normalise import Op
from fxq.nn.facts import Effect, TensorFacts, facts_of
from fxq.ops.vocabulary import LAYER_KINDS, Kind
from fxq.passes.aliasing import Aliasing, data_readers

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_LONGEST = 4


@dataclass
class Match:
    """A chain of nodes, each the only reader of the one before, that becomes one int8 op."""

    nodes: list[fx.Node]
    ops: list[Op]
    entry: BackendPatternConfig
    dtypes: DTypeConfig

    @property
    def is_layer(self) -> bool:
        return self.ops[0].type.kind in LAYER_KINDS

    def position_of(self, kind: Kind) -> int | None:
        """Where the op of this kind is, among those that follow the first."""
        return next((i for i, op in enumerate(self.ops) if i and op.type.kind is kind), None)

    def reads(self) -> list[tuple[fx.Node, fx.Node]]:
        """Each tensor that comes from outside the chain, with the node that reads it."""
        pairs = zip(self.nodes, self.ops, strict=True)
        return [
            (value, node) for node, op in pairs for value in op.inputs if value not in self.nodes
        ]


def _tensor(node: fx.Node) -> TensorFacts | None:
    tensor = facts_of(node).tensor
    return tensor if tensor and tensor.dtype in _FLOATS else None


def _int8_dtypes(entry: BackendPatternConfig | None) -> DTypeConfig | None:
    configs = entry.dtype_configs if entry else []
    return next((d for d in configs if torch.float32 not in (d.input_dtype, d.weight_dtype)), None)


class Matcher:
    def __init__(self, graph: fx.Graph, ops: dict[fx.Node, Op], backend: BackendConfig) -> None:
        self.graph, self.ops, self.backend = graph, ops, backend
        self.aliasing = Aliasing(graph, ops)
        self.matches: list[Match] = []
        self.reasons: dict[fx.Node, str] = {}  # why a node starts no match
        self._taken: set[fx.Node] = set()
        # Layers go first, so that they get the adds and activations after them.
        for node in sorted(ops, key=lambda node: ops[node].type.kind not in LAYER_KINDS):
            if node not in self._taken and ops[node].type.kind is not Kind.METADATA:
                self._match_from(node)

    def _is_usable(self, node: fx.Node) -> bool:
        op = self.ops.get(node)
        if op is None or node in self._taken or not all(map(_tensor, (node, *op.inputs))):
            return False
        # Others see what such an op writes, so it has to run as it is.
        return not (facts_of(node).effect is Effect.IN_PLACE and self.aliasing.is_volatile(node))

    def _continues(self, chain: list[fx.Node], node: fx.Node) -> bool:
        head, facts = facts_of(chain[0]), facts_of(node)
        if not self._is_usable(node) or facts.excluded or facts.qconfig not in (None, head.qconfig):
            return False
        before, after, op = _tensor(chain[-1]), _tensor(node), self.ops[node]
        assert before and after
        if op.inputs.count(chain[-1]) != 1 or (before.shape, before.dtype) != (
            after.shape,
            after.dtype,
        ):
            return False
        # A norm scales dimension 1, which must be the one that the layer writes.
        if op.type.kind is Kind.NORM and len(before.shape) != self.ops[chain[0]].type.rank + 2:
            return False
        # The whole chain will run where its last node is.
        reads = ((value, reader) for reader in chain for value in self.ops[reader].inputs)
        return not any(
            self.aliasing.changes_between(value, reader, node)
            for value, reader in reads
            if value not in chain
        )

    def _chain_from(self, head: fx.Node) -> list[fx.Node]:
        chain = [head]
        while len(chain) < _LONGEST:
            readers = data_readers(chain[-1], self.ops)
            if len(readers) != 1 or not self._continues(chain, readers[0]):
                break
            # A norm is folded where its layer is, so readers of the layer's size can stay.
            if len(chain[-1].users) > 1 and self.ops[readers[0]].type.kind is not Kind.NORM:
                break
            chain += readers
        return chain

    def _match_from(self, head: fx.Node) -> None:
        if facts_of(head).qconfig is None:
            self.reasons[head] = "its qconfig is None"
            return
        if not self._is_usable(head):
            self.reasons[head] = "its input is not a dense floating-point tensor"
            return
        chain = self._chain_from(head)
        while chain:
            ops = [self.ops[node] for node in chain]
            entry = self.backend._entry_for(op.type for op in ops)
            if entry and (dtypes := _int8_dtypes(entry)):
                self.matches.append(Match(chain, ops, entry, dtypes))
                self._taken.update(chain)
                return
            chain.pop()
        self.reasons[head] = f"the backend config has no int8 {self.ops[head].type.name}"
