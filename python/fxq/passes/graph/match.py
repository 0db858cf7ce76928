"""The pattern matcher. A pattern is a chain of nodes, each the only reader of the one before.

The backend's patterns are rows of its `BackendConfig`, and each other fusion is a `Fusion` row.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from operator import contains
from typing import NamedTuple, TypeVar

from torch import fx, nn

from fxq._torch import is_erased
from fxq.ir.ops import op_of
from fxq.ops.vocabulary import Kind
from fxq.passes.graph.rewrite import module_of
from fxq.runtime.graph_module import GraphModule

Row = TypeVar("Row")
Chain = list[fx.Node]
# What a node may be: a kind of op, an op's name, or a module's class. None makes it optional.
Label = Kind | str | type[nn.Module] | None
_LONGEST_CHAIN = 4


def longest_match(
    head: fx.Node,
    readers: Callable[[fx.Node], list[fx.Node]],
    row_for: Callable[[Chain], Row | None],
    continues: Callable[[Chain, fx.Node], bool] = lambda *_: True,
) -> Row | None:
    """The row for the longest chain from `head` that has one."""
    chain = [head]
    while (
        len(chain) < _LONGEST_CHAIN
        and len(after := readers(chain[-1])) == 1
        and continues(chain, after[0])
    ):
        chain += after
    return next(filter(None, (row_for(chain[:n]) for n in range(len(chain), 0, -1))), None)


class Fusion(NamedTuple):
    pattern: Sequence[Sequence[Label]]  # the choices for each node
    applies: Callable[[GraphModule, Chain], object]
    rewrite: Callable[[GraphModule, Chain], None]


def _labels(owner: GraphModule, node: fx.Node) -> set[Label]:
    op = op_of(owner, node)
    return {*type(module_of(owner, node)).__mro__, *((op.type.kind, op.type.name) if op else ())}


def fuse(
    owner: GraphModule,
    fusions: Iterable[Fusion],
    readers: Callable[[fx.Node], list[fx.Node]] = lambda node: list(node.users),
) -> None:
    """Rewrites each chain that fits a row, from the top of the graph down."""
    choices = ((labels, row) for row in fusions for labels in itertools.product(*row.pattern))
    rows = [([label for label in labels if label], row) for labels, row in choices]
    firsts = {labels[0] for labels, _ in rows}

    def row_for(chain: Chain) -> tuple[Fusion, Chain] | None:
        found = [_labels(owner, node) for node in chain]
        fitting = (r for ls, r in rows if len(ls) == len(found) and all(map(contains, found, ls)))
        return next(((row, chain) for row in fitting if row.applies(owner, chain)), None)

    for head in list(owner.graph.nodes):
        is_first = not is_erased(head) and firsts & _labels(owner, head)
        if is_first and (match := longest_match(head, readers, row_for)):
            match[0].rewrite(owner, match[1])
