"""Finds the op calls that int8 modules make, by running their `forward` on symbols.

A symbol has no shape and no values, and a module's buffers are symbols too. So whatever can be
recorded holds for any input, and a `forward` that asks for more is left to Python.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxq._torch import (
    Args,
    buffers_of,
    children_of,
    parameters_of,
    qualified_name,
    schema_of,
    set_members,
)
from fxq.ops import native

_aten = torch.ops.aten
_OVERLOADS: dict[object, object] = {
    torch.cat: _aten.cat.default,
    torch.flatten: _aten.flatten.using_ints,
}


class UnrecordableError(Exception):
    pass


@dataclass(eq=False, frozen=True)
class Symbol:
    """A buffer, the result of an op call, or else an input."""

    buffer: Tensor | None = None
    op: Any = None
    arguments: Sequence[Any] = ()
    known_dtype: torch.dtype | None = None
    requires_grad: bool = field(default=False, init=False)

    @property
    def dtype(self) -> torch.dtype:
        if self.known_dtype is None:
            raise UnrecordableError
        return self.known_dtype

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Args, kwargs: object = None
    ) -> "Symbol":
        is_ours = qualified_name(function).startswith("fxq::")
        op = function.default if is_ours else _OVERLOADS.get(function)
        if op is None or kwargs or len(schema_of(op).returns) != 1:
            raise UnrecordableError
        named = {
            wanted.name: arg for wanted, arg in zip(schema_of(op).arguments, args, strict=False)
        }
        is_layer = "weight" in named
        gives_float = op is torch.ops.fxq.dequantize.default or (
            is_layer and named.get("grid") is None
        )
        return _call(
            op, *args, dtype=torch.float32 if gives_float else torch.uint8 if is_layer else None
        )

    def __mul__(self, other: Self) -> "Symbol":
        return _call(_aten.mul.Tensor, self, other)

    def __getitem__(self, index: int) -> "Symbol":
        return _call(_aten.select.int, self, 0, index)

    def dim(self) -> int:
        if self.buffer is None:
            raise UnrecordableError
        return self.buffer.dim()

    def is_floating_point(self) -> bool:
        """An int8 op that is given floats raises, which leaves that call to Python."""
        return False

    def flatten(self, *dims: int) -> "Symbol":
        return _call(_aten.flatten.using_ints, self, *dims)

    def contiguous(self) -> "Symbol":
        return _call(_aten.contiguous.default, self, dtype=self.known_dtype)

    def to(self, dtype: torch.dtype) -> "Symbol":
        like = Symbol(torch.empty(0, dtype=dtype, device="cpu"))
        return _call(_aten.type_as.default, self, like, dtype=dtype)

    def _refuse(self, *_: object) -> object:
        raise UnrecordableError

    __getattr__ = __bool__ = __iter__ = _refuse


def _fits(value: object, kind: str) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(value, kind[len("Optional[") : -1])
    if kind.startswith("List["):
        return isinstance(value, list | tuple) and all(
            _fits(v, kind[len("List[") : -1]) for v in value
        )
    return type(value) is {"Tensor": Symbol, "int": int, "bool": bool, "str": str}.get(kind)


def _call(op: object, *arguments: object, dtype: torch.dtype | None = None) -> Symbol:
    kinds = (str(wanted.type) for wanted in schema_of(op).arguments)
    if not all(map(_fits, arguments, kinds)):
        raise UnrecordableError
    return Symbol(None, op, arguments, dtype)


def on_symbols(module: nn.Module) -> nn.Module:
    """A twin whose buffers are symbols."""
    twin = object.__new__(type(module))
    buffers = {k: None if v is None else Symbol(v) for k, v in buffers_of(module).items()}
    vars(twin).update(vars(module))
    set_members(twin, children_of(module), parameters_of(module), buffers)
    return twin


def _operands(symbol: Symbol) -> list[Symbol]:
    lists = (arg if isinstance(arg, list | tuple) else [arg] for arg in symbol.arguments)
    return [item for items in lists for item in items if isinstance(item, Symbol)]


def _step(symbol: Symbol, numbers: dict[Symbol, int]) -> native.Step:
    constants, tensors, lists = {}, {}, {}
    for position, value in enumerate(symbol.arguments):
        if isinstance(value, Symbol):
            tensors[position] = numbers[value]
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Symbol):
            lists[position] = [numbers[item] for item in value]
        else:
            constants[position] = value
    schema = schema_of(symbol.op)
    return native.Step(schema.name, schema.overload_name, constants, tensors, lists)


def program_of(
    inputs: list[Symbol], made: list[Symbol], results: list[Symbol]
) -> tuple[native.Program, list[Tensor]]:
    """One that computes all of `made` in order, and the buffers that it takes after its inputs."""
    seen: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in seen:
            for operand in _operands(symbol):
                visit(operand)
            seen[symbol] = None

    for symbol in made:
        visit(symbol)
    buffers = {symbol: symbol.buffer for symbol in seen if symbol.buffer is not None}
    calls = [symbol for symbol in seen if symbol.op is not None]
    numbers = {symbol: number for number, symbol in enumerate([*inputs, *buffers, *calls])}
    steps = [_step(symbol, numbers) for symbol in calls]
    program = native.Program(len(inputs) + len(buffers), steps, [numbers[y] for y in results])
    return program, list(buffers.values())
