"""A proxy that carries the example's value.

Whatever a proxy tells the model's Python code becomes fixed in the graph. So it tells only what a
guard can check (dtype, rank, None-ness, a tuple's length), and breaks the graph for the rest.
"""

import dis
import enum
import operator
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, fx

from fxq._torch import Function
from fxq.capture.tracing.base import BaseTracer
from fxq.ir import input_guards


class Unknown(enum.Enum):
    """The value of a proxy when there is no example."""

    TENSOR = enum.auto()
    OTHER = enum.auto()  # a size, a dtype or a device


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor that comes from outside the graph, and so may differ in rank or dtype next time."""

    node: fx.Node
    label: str
    rank: int
    dtype: torch.dtype


_RANK_QUERIES = {"dim", "ndim", "ndimension"}
_DTYPE_QUERIES = {"dtype", "is_floating_point", "is_complex", "element_size", "itemsize"}
# A parameter's answers to these are the same on every call. Its device is not: models move.
STATE_QUERIES = _RANK_QUERIES | _DTYPE_QUERIES | {
    *("shape", "size", "numel", "nelement", "stride", "is_contiguous", "requires_grad", "layout"),
    *("is_meta", "is_sparse", "is_nested", "__len__", "__hash__"),
}  # fmt: skip


def _unpack_count() -> int | None:
    """How many names the caller's caller is unpacking into, if that is what it is doing."""
    frame = sys._getframe(2)
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset == frame.f_lasti and instruction.opname == "UNPACK_SEQUENCE":
            return instruction.argval
    return None


class ValueProxy(fx.Proxy):
    tracer: BaseTracer

    def __init__(self, node: fx.Node, tracer: BaseTracer, example: Any) -> None:
        super().__init__(node, tracer)
        self._example = example
        self._sources: frozenset[Source] = frozenset()
        self._label: str | None = None  # set if the value comes from outside the graph
        self._rank_varies = False  # with the sizes, as after squeeze()

    def _fix_rank(self) -> None:
        if self._rank_varies:
            self.tracer.break_graph("reads the rank of a squeezed tensor")
        for source in self._sources:
            self.tracer.guard(source.node, input_guards.expect_rank, source.rank, source.label)

    def _fix_dtype(self) -> None:
        for source in self._sources:
            self.tracer.guard(source.node, input_guards.expect_dtype, source.dtype, source.label)

    def _fix_length(self, length: int) -> int:
        measured = self.tracer.create_proxy("call_function", len, (self,), {})
        label = self._label or f"The value of '{self.node.name}'"
        self.tracer.create_proxy(
            "call_function", input_guards.expect_length, (measured, length, label), {}
        )
        return length

    def __getattr__(self, name: str) -> Any:
        example = self._example
        if isinstance(example, Unknown) and not name.startswith("_"):
            if example is Unknown.OTHER or not hasattr(Tensor, name):
                self.tracer.break_graph(
                    f"reads '{name}' of a value that only an example could show"
                )
            known = getattr(Tensor, name)
        else:
            with self.tracer.paused():  # or reading a property would be recorded, on a constant
                known = getattr(example, name)
            if isinstance(example, Tensor):
                if self.node.op == "get_attr" and name in STATE_QUERIES:
                    return known
                if name in _RANK_QUERIES | _DTYPE_QUERIES:
                    self._fix_rank() if name in _RANK_QUERIES else self._fix_dtype()
                    return known
        if callable(known):
            return lambda *args, **kwargs: self.tracer.create_proxy(
                "call_method", name, (self, *args), kwargs
            )
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def has_fixed_length(self) -> bool:
        example = self._example
        if isinstance(example, Tensor):
            return self.node.op == "get_attr"
        # Named tuples and those from modules have a set length. Those from unbind or split do not.
        structured = type(example) is not tuple or self._label or self.node.op == "call_module"
        return isinstance(example, tuple) and bool(structured)

    def __len__(self) -> int:
        if not self.has_fixed_length():
            self.tracer.break_graph("takes a length that depends on the input")
        if isinstance(self._example, torch.Size):
            self._fix_rank()
        elif isinstance(self._example, tuple):
            self._fix_length(len(self._example))
        return len(self._example)

    def __iter__(self) -> Iterator[Any]:
        # Unpacking would raise on any other length in Python too, so a guard loses nothing.
        count = _unpack_count()
        if count is not None and not isinstance(self._example, dict):
            self._fix_length(count)
        elif self.has_fixed_length():
            count = len(self)
        else:
            self.tracer.break_graph("loops over a tensor, or over something of varying length")
        return iter([cast(Any, self)[i] for i in range(count)])

    def __bool__(self) -> NoReturn:
        self.tracer.break_graph("branches on a value or a size")

    def __contains__(self, item: object) -> NoReturn:
        self.tracer.break_graph("searches one of its inputs")

    def __int__(self) -> NoReturn:
        self.tracer.break_graph("turns a value or a size into a Python number")

    __float__ = __int__

    def __hash__(self) -> NoReturn:
        self.tracer.break_graph("uses a value or a size as a key")

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __setitem__(self, key: object, value: object) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("node", "tracer", "_example", "_sources", "_label", "_rank_varies"):
            self.tracer.break_graph(f"sets '{name}' on a tensor")
        super().__setattr__(name, value)


def _in_place_operator(name: str) -> Function:
    def method(self: ValueProxy, other: object) -> object:
        # On a number `+=` only rebinds the name, and fx's code for it would rebind the node's too.
        mutable = isinstance(self._example, Tensor | list) or self._example is Unknown.TENSOR
        target = getattr(operator, f"__i{name}__" if mutable else f"__{name}__")
        return self.tracer.create_proxy("call_function", target, (self, other), {})

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(ValueProxy, f"__i{_name}__", _in_place_operator(_name))
