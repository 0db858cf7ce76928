"""The outline of a graph: which module calls it stands for, and where each begins and ends.

A graph is flat, so that int8 regions cross blocks. The outline is what lets a block run by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fxq.ir.metadata import NodeMeta
from fxq.stored import Stored

Key = int | str


@dataclass(frozen=True)
class Value(Stored):
    """What passes into or out of a call, by the name of its node in the trace."""

    name: str
    dtype: torch.dtype | None = None  # None unless it is a tensor
    rank: int = 0
    dim_order: tuple[int, ...] = ()


def values_in(template: Any, keys: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Value]]:
    """Each value in nested tuples, lists and dicts, with the keys that lead to it."""
    if isinstance(template, Value):
        yield keys, template
    elif isinstance(template, tuple | list | dict):
        for key, item in template.items() if isinstance(template, dict) else enumerate(template):
            yield from values_in(item, (*keys, key))


@dataclass(eq=False)
class ModuleCall(Stored):
    path: str  # from the graph
    parent: int  # the index of the call that made this one
    arguments: Any = None  # `(args, kwargs)`, of values and constants
    result: Any = None
    is_separable: bool = False  # all that it does goes from those arguments to that result

    def inputs(self) -> list[Value]:
        return list({value.name: value for _, value in values_in(self.arguments)}.values())

    def outputs(self) -> list[Value]:
        return [value for _, value in values_in(self.result)]


@dataclass
class Outline(Stored):
    calls: list[ModuleCall] = field(default_factory=list)  # as they began, the graph's own first
    producers: dict[str, str] = field(default_factory=dict)  # the node of each value not fused away
    int8: list[str] = field(default_factory=list)  # the nodes that give uint8 for a float value
    replaced: dict[str, str] = field(
        default_factory=dict
    )  # the user's module, by our module's path
    norms: dict[str, str] = field(default_factory=dict)  # the norm in a module of ours, likewise

    def span(self, path: str) -> range:
        """The indexes of a module's first call and of those that it makes. If it has none, all."""
        start = next((i for i, call in enumerate(self.calls) if call.path == path), 0)
        later = range(start + 1, len(self.calls))
        return range(
            start, next((i for i in later if self.calls[i].parent < start), len(self.calls))
        )

    def follow(self, graph: fx.Graph) -> None:
        """Takes in what passes have done. A graph from a file has no metadata, and needs none."""
        metas: dict[str, NodeMeta] = {n.name: n.meta["fxq"] for n in graph.nodes if "fxq" in n.meta}
        if metas:
            self.producers = {value: name for name, meta in metas.items() for value in meta.values}
            self.int8 = [name for name, meta in metas.items() if meta.is_int8]
