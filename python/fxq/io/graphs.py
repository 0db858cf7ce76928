"""A graph's records as JSON. fx turns a graph into source code, so every name is checked first."""

import keyword
import unicodedata
from collections.abc import Collection
from dataclasses import astuple
from typing import Any, NoReturn

from torch import Tensor, fx, nn

from fxq._torch import Args, Kwargs, children_of
from fxq.errors import FileError
from fxq.io import allowed
from fxq.io.values import Entry, decode, encode, require
from fxq.ir.outline import ModuleCall, Outline, Value
from fxq.paths import fetch
from fxq.runtime.serialize import NodeName, NodeRecord, from_records, to_records

_PLAIN_TYPES = {cls.__name__: cls for cls in (bool, int, float, str, Tensor)}
_TYPES: dict[str, object] = {
    **_PLAIN_TYPES,
    **{f"{k}?": cls | None for k, cls in _PLAIN_TYPES.items()},
}


def is_member_name(name: object) -> bool:
    """Whether a child or a tensor may have this name, which fx may put between double quotes."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and bool(name)
        and not set(name) & set('."\\')
        and not name.startswith("__")
    )


def _is_identifier(name: Any) -> bool:
    # Python reads some other alphabets as ASCII, which would let one name pass for another.
    is_plain = isinstance(name, str) and unicodedata.is_normalized("NFKC", name)
    return is_plain and name.isidentifier() and not keyword.iskeyword(name)


def _check_call(op: str, target: Any, args: Args, kwargs: Kwargs) -> None:
    require(all(map(_is_identifier, kwargs)), f"the keywords {list(kwargs)!r:.60} are not names")
    if op == "call_method":
        require(allowed.is_method(target), f"the method {target!r:.60} is not allowed")
        require(args and isinstance(args[0], NodeName), f"{target!r} is called on a constant")
    elif target is getattr:
        is_field = len(args) == 2 and not kwargs and isinstance(args[0], NodeName)
        require(
            is_field and allowed.is_attribute(args[1]),
            f"reading the attribute {args[1:]!r:.60} is not allowed",
        )
    elif op == "placeholder":
        name = target.removeprefix("*").removeprefix("*")
        require(
            _is_identifier(name) and name != "self", f"{target!r:.60} is not an argument's name"
        )


def _check_member(op: str, target: Any, owner: nn.Module, constants: Entry) -> None:
    *parents, name = parts = target.split(".")
    require(all(map(is_member_name, parts)), f"{target!r:.60} is not the path of a member")
    for part in parts if op == "call_module" else parents:
        # A child could bear the name of something else, such as `forward`.
        child = children_of(owner).get(part)
        require(child is not None and getattr(owner, part) is child, f"{target!r:.60} is no module")
        owner = fetch(owner, part)
    if op == "get_attr":
        value = constants[target] if target in constants else getattr(owner, name, None)
        require(isinstance(value, Tensor), f"{target!r:.60} is no tensor")


def describe_graph(graph: fx.Graph) -> list[Entry]:
    def as_node(value: object) -> object:
        return {"node": value.name} if isinstance(value, NodeName) else None

    def describe(node: NodeRecord) -> Entry:
        _check_call(node.op, node.target, node.args, node.kwargs)
        target = allowed.name_of(node.target) if node.op == "call_function" else node.target
        record = {"name": node.name, "op": node.op, "target": target}
        kwargs = {name: encode(value, as_node) for name, value in node.kwargs.items()}
        annotation = next((name for name, cls in _TYPES.items() if cls == node.type), None)
        rest = {"args": encode(list(node.args), as_node), "kwargs": kwargs, "type": annotation}
        return record | {key: value for key, value in rest.items() if value}

    return [describe(node) for node in to_records(graph)]


def build_graph(
    records: list[Entry],
    owner: nn.Module,
    constants: dict[str, object],
    functions: allowed.Functions,
) -> fx.Graph:
    nodes: dict[str, NodeRecord] = {}

    def as_node(kind: str, name: Any) -> Any:
        return NodeName(nodes[name].name) if kind == "node" else None

    for record in records:
        name, op, target = record["name"], record["op"], record["target"]
        # A node named `self` would turn a call of a child into a call of any method.
        is_free = name not in nodes and name not in ("self", "__builtins__")
        require(_is_identifier(name) and is_free, f"{name!r:.60} cannot name a node")
        require(isinstance(target, str), f"the target of {name!r} is not text")
        args = tuple(decode(list(record.get("args", [])), as_node))
        kwargs = {key: decode(value, as_node) for key, value in record.get("kwargs", {}).items()}
        if op == "call_function":
            target = functions.find(target) or _not_allowed(target)
        elif op in ("call_module", "get_attr"):
            _check_member(op, target, owner, constants)
        else:
            require(op in ("placeholder", "call_method", "output"), f"{op!r:.60} is not an op")
        _check_call(op, target, args, kwargs)
        annotation = _TYPES[record["type"]] if "type" in record else None
        nodes[name] = NodeRecord(name, op, target, args, kwargs, annotation, {})
    require(
        [r["op"] for r in records].index("output") == len(records) - 1, "an output is misplaced"
    )
    return from_records(list(nodes.values()))


def _not_allowed(name: str) -> NoReturn:
    name = name.removeprefix("model:").partition("@")[0]
    raise FileError(
        f"The file calls {name!r:.80}, which is not on fxq's allow-list. If that is a function "
        "or class of your model, pass it in fxq.load(..., trusted=[...])."
    )


def describe_outline(outline: Outline) -> Entry:
    def as_value(item: object) -> object:
        return {"value": encode(astuple(item))} if isinstance(item, Value) else None

    fields = ([c.path, c.parent, c.arguments, c.result, c.is_separable] for c in outline.calls)
    return {**vars(outline), "calls": [encode(call, as_value) for call in fields]}


def build_outline(entry: Entry, paths: Collection[str]) -> Outline:
    """Slices turn these calls into source code too."""

    def as_value(kind: str, content: Any) -> Value | None:
        return Value(*decode(content)) if kind == "value" else None

    calls = [ModuleCall(*decode(call, as_value)) for call in entry["calls"]]
    for index, call in enumerate(calls):
        require(-1 <= call.parent < index, "a call is out of order")
        call.is_separable &= call.path in paths
        keywords = call.arguments[1] if call.arguments else {}
        call.is_separable &= all(map(_is_identifier, keywords))
    return Outline(**{**entry, "calls": calls})
