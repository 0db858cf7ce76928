"""Turns the calls that recorded code makes on tensors into nodes, and computes their examples."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxq._torch import Args, Kwargs, schema_of, storage_of, tree_leaves
from fxq.executor.functions import compares_objects, recorded_frame
from fxq.executor.overloads import call_with, overloads_of, parameters_of, resolve
from fxq.executor.proxies import Proxy, Subject, node_of, real
from fxq.executor.sizes import Number, operand_for
from fxq.executor.trace import Node, Trace, order_of

aten = torch.ops.aten
_LISTS = {"TensorType": "tensors", "FloatType": "floats"}
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_UNREPEATABLE = (
    *(torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view),
    *(torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output),
)
# These change how autograd sees a tensor, or where it lies, and not its values.
_ON_AUTOGRAD = ("requires_grad_", "detach_", "retain_grad", "set_", "set_data", "rename_")
_SMALL = 1 << 16  # elements


def _operand(trace: Trace, value: Any, kinds: tuple[str, ...]) -> Any:
    if type(value) is not list:
        return node_of(value) or operand_for(value)
    items = [_operand(trace, item, ()) for item in value]
    if kinds[-2:] == ("OptionalType", "TensorType"):
        return trace.shared("optional_tensors", *items)
    if kinds[-1] in _LISTS or any(type(item) is Node for item in items):
        return trace.shared(_LISTS.get(kinds[-1], "ints"), *items)
    return items


def _is_repeatable(op: Any, named: dict[str, Any]) -> bool:
    """Whether it needs no random numbers, and changes nothing that its schema does not show."""
    if op.overloadpacket.__name__ in _ON_AUTOGRAD or not schema_of(op).returns:
        return False
    if op is aten.index.Tensor:
        return all(
            real(i).dtype in (torch.int64, torch.int32) for i in named["indices"] if i is not None
        )
    if "dropout_p" in named:
        return named["dropout_p"] == 0
    trains = named.get("training") or named.get("train") or named.get("use_input_stats")
    trains = trains and named.get("running_mean", ...) is not None
    is_ours = op.namespace.startswith("fxq") and not schema_of(op).is_mutable
    has_flaw = any(tag in op.tags for tag in _UNREPEATABLE)
    return is_ours or (op.namespace == "aten" and not (trains or has_flaw))


def _joins_unlike_ranks(op: Any, values: list[Any]) -> bool:
    """cat passes over an empty vector, so there as in squeeze a size decides the rank."""
    return op is aten.cat.default and len({real(part).dim() for part in values[0]}) > 1


class Tensors:
    def __init__(self, recorder: Any) -> None:
        self.recorder = recorder
        self.trace: Trace = recorder.trace
        self._undoing: list[Callable[[], object]] = []
        self.written: set[int] = set()  # the storages of inputs

    def restore_inputs(self) -> None:
        while self._undoing:
            self._undoing.pop()()

    def number(self, op: str, value: int, x: Proxy, *args: object) -> Number:
        return Number(self.trace, value, self.trace.shared(op, node_of(x), *args), False)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls aten's op of this name, as a function."""
        return self.dispatch(getattr(aten, name), args, kwargs)

    def dispatch(self, packet: Any, args: Args, kwargs: Kwargs, is_method: bool = False) -> Any:
        ops = overloads_of(packet) if hasattr(packet, "overloads") else [packet]
        kwargs = {k: v for k, v in kwargs.items() if k != "requires_grad" or v is not False}
        if (found := resolve(ops, args, kwargs, is_method)) is None:
            self.trace.refuse(f"it calls {packet} in an unknown way")
        op, values = found
        named = {p.name: value for p, value in zip(parameters_of(op), values, strict=True)}
        if op.overloadpacket.__name__.rstrip("_") in _DROPOUTS and not named["train"]:
            return values[0]
        if not _is_repeatable(op, named):
            self.trace.refuse(f"{op} cannot be repeated")
        return self._write(op, values) if schema_of(op).is_mutable else self._compute(op, values)

    def _node(self, op: Any, values: list[Any]) -> Node:
        pairs = zip(values, parameters_of(op), strict=True)
        return Node(op, tuple(_operand(self.trace, value, p.kinds) for value, p in pairs))

    def _example(self, op: Any, values: list[Any]) -> Any:
        try:
            return call_with(op, values)
        except Exception as error:
            self.trace.has_failed = True
            self.trace.refuse(f"{op} raised {error}")

    def _compute(self, op: Any, values: list[Any]) -> Any:
        result, node = self._example(op, values), self.trace.add(self._node(op, values))
        if any(node_of(v) and result is real(v) for v in values) and compares_objects(
            recorded_frame().f_code
        ):
            self.trace.refuse(f"{op} gives its own argument, where the code may notice")
        inputs = [v for v in values if (n := node_of(v)) and n.may_be_input]
        is_view = any(r.alias_info for r in schema_of(op).returns) and bool(inputs)

        def tensor(of: Node, value: Any) -> Proxy:
            if type(value) is not Tensor and not any(value is real(v) for v in inputs):
                self.trace.refuse(f"{op} gives a {type(value).__name__}")
            shares = any(storage_of(value) == storage_of(real(v)) for v in inputs)
            of.dtype, of.rank, of.may_be_input = value.dtype, value.dim(), is_view or shares
            of.order = order_of(value)
            return Proxy(Subject(self.recorder, value, node=of))

        if type(result) is tuple:
            return tuple(
                tensor(self.trace.shared("result", node, i), y) for i, y in enumerate(result)
            )
        if type(result) is list:
            self.trace.shared("eq", self.trace.shared("len", node), len(result))
            return [tensor(self.trace.shared("item", node, i), y) for i, y in enumerate(result)]
        if op.overloadpacket is aten.squeeze or _joins_unlike_ranks(op, values):
            self.trace.shared("eq", self.trace.shared("dim", node), result.dim())
        return tensor(node, result)

    def _reverse_of(self, op: Any, values: list[Any]) -> tuple[Any, list[Any]]:
        """Saves what a write will cover, which in a cache is a small part."""
        if op is aten.index_copy_.default:
            return op, [*values[:3], self.call("index_select", *values[:3])]
        if op is aten.index_put_.default:
            return op, [*values[:2], self.call("index", *values[:2]), False]
        if op is aten.scatter_.src:
            return op, [*values[:3], self.call("gather", *values[:3])]
        if op.__name__.startswith(("index_", "scatter_", "put_")):
            self.trace.refuse(f"{op} could be undone only by a whole copy")
        return aten.copy_.default, [values[0], self.call("clone", values[0]), False]

    def _write(self, op: Any, values: list[Any]) -> Any:
        written = [
            a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write
        ]
        if written != ["self"] or not (target := node_of(values[0])):
            self.trace.refuse(f"{op} writes to {written}")
        undo = None
        if target.may_be_input:
            x = real(values[0])
            overlaps = any(n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True))
            if overlaps or (x.is_inference() and not torch.is_inference_mode_enabled()):
                self.trace.has_failed = True
                self.trace.refuse("it makes a write that cannot be undone")
            reverse = self._reverse_of(op, values)
            undo = self._node(*reverse)
            self.written.add(storage_of(x))
        self._example(op, values)
        if undo:
            self._undoing.append(functools.partial(call_with, *reverse))
        node = self.trace.add(self._node(op, values))
        node.undo, node.writes = undo, True
        return values[0]

    def constant(self, value: Tensor) -> Proxy:
        node = self.trace.add(Node(aten.clone.default, (value, None), value.dtype, value.dim()))
        return Proxy(Subject(self.recorder, value.clone(), node=node))

    def confirmed(
        self, function: Any, args: Args, kwargs: Kwargs, translate: Callable[[], Any]
    ) -> Any:
        """Holds a translation to what torch's own function gives, where that costs little."""
        count = len(self.trace.nodes)
        result = translate()
        given = [x for x in tree_leaves(real([args, kwargs])) if isinstance(x, Tensor)]
        made = [real(y) for y in (result if type(result) in (tuple, list) else [result])]
        is_one = type(result) is Proxy
        if any(node.writes for node in self.trace.nodes[count:]) or result is None:
            return result
        if is_one and max(x.numel() for x in given + made) > _SMALL:
            return result
        try:
            want = function(*real(args), **real(kwargs))
        except Exception as error:
            self.trace.refuse(f"{function} raised {error}")
        wanted = [want] if is_one else want
        if len(wanted) != len(made) or not all(
            map(_is_alike, made, wanted, [function] * len(made))
        ):
            self.trace.refuse(f"{function} is not the op of its name")
        return result if is_one else type(want)(result)


def _is_alike(a: Tensor, b: object, function: Any) -> bool:
    if not isinstance(b, Tensor) or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if "empty" in getattr(function, "__name__", "") or a.equal(b):
        return True
    return bool(operator.or_(a == b, a.isnan() & b.isnan()).all())
