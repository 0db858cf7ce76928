"""A graph as a list of records, by which it is copied, pickled and saved.

torch's own GraphModule pickles as source code and is traced again on load, which loses `node.meta`.
"""

import importlib
from dataclasses import dataclass
from functools import reduce
from typing import Any

from torch import fx

from fxq._torch import Operator
from fxq.stored import Stored


@dataclass  # not hashable, so that a file cannot make one a key, where it would stay unresolved
class NodeName(Stored):
    name: str


@dataclass(frozen=True)
class FunctionName(Stored):
    """A function by its name, since pickle cannot find `F.max_pool2d` or a torch op by itself."""

    module: str
    path: str

    def resolve(self) -> Any:
        return reduce(getattr, self.path.split("."), importlib.import_module(self.module))


@dataclass(frozen=True)
class NodeRecord(Stored):
    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    type: Any
    meta: dict[str, Any]

    def __getstate__(self) -> dict[str, object]:
        return {
            **vars(self),
            "target": _by_name(self.target) if callable(self.target) else self.target,
        }


def _by_name(target: object) -> object:
    if isinstance(target, Operator):
        return FunctionName("torch", f"ops.{target}")
    name = FunctionName(getattr(target, "__module__", None) or "", getattr(target, "__name__", ""))
    try:
        return name if name.resolve() is target else target
    except (AttributeError, ImportError, ValueError):
        return target


def to_records(graph: fx.Graph) -> list[NodeRecord]:
    def record(node: fx.Node) -> NodeRecord:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda input: NodeName(input.name))  # type: ignore[arg-type,return-value]
        return NodeRecord(node.name, node.op, node.target, args, kwargs, node.type, node.meta)

    return [record(node) for node in graph.nodes]


def from_records(records: list[NodeRecord]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}

    def restore(value: Any) -> Any:
        return nodes[value.name] if isinstance(value, NodeName) else value

    for record in records:
        args, kwargs = fx.node.map_aggregate((record.args, record.kwargs), restore)
        target = (
            record.target.resolve() if isinstance(record.target, FunctionName) else record.target
        )
        node = graph.create_node(record.op, target, args, kwargs, record.name, record.type)
        node.name, node.meta = record.name, record.meta
        nodes[record.name] = node
    return graph
