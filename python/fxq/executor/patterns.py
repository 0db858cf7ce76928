"""Matches trees of ops in a trace, and puts one op in their place."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from fxq.executor.trace import Node, Trace

aten = torch.ops.aten
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
END = object()  # in a pattern, where there may be no more arguments


@dataclass(frozen=True)
class Operand:
    """Matches anything, but the same wherever the name comes again."""

    name: str


class Either(tuple[Any, ...]):
    __slots__ = ()


class Both(tuple[Any, ...]):
    __slots__ = ()


class Fusion(NamedTuple):
    """A pattern is an op and its first arguments, each an `Operand`, a constant or a pattern.

    The rewrite gets the operands by name, with `root`, `trace` and `uses`. It gives an op and all
    its arguments, or anything false to leave things as they are.
    """

    pattern: tuple[Any, ...]
    rewrite: Callable[[Any], Any]


Match = tuple[dict[str, Any], tuple[Node, ...]]  # the operands, and the nodes that were matched


def _is_same(a: object, b: object) -> bool:
    if type(a) is float and type(b) in (int, float):
        return math.isclose(a, b, rel_tol=1e-7)  # type: ignore[arg-type]
    return a is b or (type(a) is type(b) is not torch.Tensor and a == b)


def _all_match(patterns: tuple[Any, ...], values: tuple[Any, ...], found: Match) -> Iterator[Match]:
    if not patterns or (patterns[0] is END and not values):
        yield found
    for each in _matches(patterns[0], values[0], found) if patterns and values else ():
        yield from _all_match(patterns[1:], values[1:], each)


def _matches(pattern: Any, value: Any, found: Match) -> Iterator[Match]:
    operands, nodes = found
    if type(pattern) is Operand:
        if pattern.name not in operands or _is_same(operands[pattern.name], value):
            yield operands | {pattern.name: value}, nodes
    elif type(pattern) is Either:
        for option in pattern:
            yield from _matches(option, value, found)
    elif type(pattern) is Both:
        yield from _all_match(pattern, (value,) * len(pattern), found)
    elif type(pattern) is not tuple:
        yield from [found] if _is_same(pattern, value) else []
    elif type(value) is Node and value.op == pattern[0]:
        args, found = value.args, (operands, (*nodes, value))
        yield from _all_match(pattern[1:], args, found)
        if value.op in _COMMUTATIVE:
            yield from _all_match(pattern[1:], (args[1], args[0], *args[2:]), found)


class Rewriter:
    def __init__(self, trace: Trace, results: list[Node]) -> None:
        self.trace = trace
        trace.prune(results)
        self.uses = Counter([*results, *(n for node in trace.nodes for n in node.needs())])
        self.gone, self.epochs, writes = set[Node](), dict[Node, int](), 0
        for node in trace.nodes:
            self.epochs[node] = writes = writes + node.writes

    def is_private(self, root: Node, inner: set[Node]) -> bool:
        """Whether nothing else uses these nodes, and no tensor is written to among them."""
        inside = Counter(n for node in (root, *inner) for n in node.operands())
        return all(self.uses[n] == inside[n] and self.epochs[n] == self.epochs[root] for n in inner)

    def _try(self, fusion: Fusion, root: Node) -> bool:
        for operands, nodes in _matches(fusion.pattern, root, ({}, ())):
            inner = set(nodes) - {root}
            if self.is_private(root, inner) and (
                new := fusion.rewrite(
                    SimpleNamespace(**operands, root=root, trace=self.trace, uses=self.uses)
                )
            ):
                self.uses.subtract(n for node in (root, *inner) for n in node.operands())
                root.op, root.args = new[0], new[1:]
                self.uses.update(root.operands())
                self.gone |= inner
                return True
        return False

    def apply(self, fusions: Iterable[Fusion]) -> None:
        """Goes through the nodes in order, so a fusion may build on the result of another."""
        by_op: dict[object, list[Fusion]] = {}
        for fusion in fusions:
            by_op.setdefault(fusion.pattern[0], []).append(fusion)
        for node in list(self.trace.nodes):
            while any(self._try(fusion, node) for fusion in by_op.get(node.op, ())):
                pass
        self.trace.nodes = [node for node in self.trace.nodes if node not in self.gone]
