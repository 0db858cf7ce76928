"""Numbers that a program computes anew on each call, such as sizes. A branch on one is a check."""

import math
import operator
from collections.abc import Callable
from typing import Any

from fxq.executor.trace import Expect, Node, Read, Trace

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "le", "le": "lt"}
_LARGEST = 2**52  # up to which a program's arithmetic is Python's


class Number:
    """Its own names are private, since the recorded code may ask it for any other."""

    __slots__ = ("_is_static", "_source", "_trace", "_value")

    def __init__(self, trace: Trace, value: Any, source: Node | Read, is_static: bool) -> None:
        self._trace, self._value, self._source, self._is_static = trace, value, source, is_static

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value if not hasattr(self._value, name) else fixed(self), name)

    def __neg__(self) -> Any:
        return _arithmetic("mul", self, -1)

    def __bool__(self) -> bool:
        return _compare("ne", self, 0)


def example_of(number: Any) -> Any:
    return number._value if type(number) is Number else number


def is_setting(number: Number) -> bool:
    """Whether it comes from the module alone."""
    return number._is_static


def source_of(number: Number) -> Node | Read:
    return number._source


def operand_for(number: Any) -> Any:
    """Its node, or a constant."""
    if type(number) is not Number:
        return number
    if type(source := number._source) is not Read:
        return source
    return number._value if source.expect is Expect.EQUAL else number._trace.shared("input", source)


def fixed(number: Any) -> Any:
    """Its value, which every replay must then have too."""
    if type(number) is not Number:
        return number
    if type(number._source) is Read:
        number._source.expects(Expect.EQUAL, number._value)
    else:
        number._trace.shared("eq", number._source, number._value)
    return number._value


def _is_number(value: object) -> bool:
    return issubclass(type(value), int | float)  # `isinstance` would ask a proxy for its class


def _is_small(value: object) -> bool:
    return type(value) is Number or (type(value) in (int, float) and abs(value) < _LARGEST)  # type: ignore[arg-type]


def _derived(op: str, value: Any, *operands: Any) -> Number:
    numbers = [each for each in operands if type(each) is Number]
    trace, is_static = numbers[0]._trace, all(map(is_setting, numbers))
    return Number(trace, value, trace.shared(op, *map(operand_for, operands)), is_static)


def _arithmetic(op: str, a: Any, b: Any) -> Any:
    values = example_of(a), example_of(b)
    if not all(map(_is_number, values)):
        return NotImplemented
    try:
        result = getattr(operator, op)(*values)
    except ArithmeticError:  # which the code may catch
        fixed(a), fixed(b)
        raise
    is_known = op in ("add", "sub", "mul", "truediv") or (
        op in ("floordiv", "mod") and type(result) is int
    )
    if is_known and all(map(_is_small, (a, b, result))):
        return _derived(op, result, a, b)
    return getattr(operator, op)(fixed(a), fixed(b))


def _compare(op: str, a: Any, b: Any) -> Any:
    if not (_is_number(example_of(a)) and _is_number(example_of(b))):
        return NotImplemented
    if not (_is_small(a) and _is_small(b)):
        return getattr(operator, op)(fixed(a), fixed(b))
    holds = getattr(operator, op)(example_of(a), example_of(b))
    if a is not b:
        _derived(op, None, a, b) if holds else _derived(_OPPOSITES[op], None, b, a)
    return holds


def truncated(number: Number) -> Number:
    is_whole = type(number._value) is int
    return number if is_whole else _derived("trunc", int(number._value), number)


def as_real(number: Number) -> Any:
    return number if type(number._value) is float else _arithmetic("mul", number, 1.0)


def _floor(number: Number) -> Number:
    return _derived("floor", math.floor(number._value), number)


def _on_fixed(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *args: function(*map(fixed, args))


_METHODS: dict[str, Callable[..., object]] = {
    **{op: lambda a, b, op=op: _compare(op, a, b) for op in _OPPOSITES},
    "gt": lambda a, b: _compare("lt", b, a),
    "ge": lambda a, b: _compare("le", b, a),
    "floor": _floor,
    "ceil": lambda number: -_floor(-number),
    "trunc": truncated,
    "abs": lambda number: -number if number < 0 else number,
    "pos": lambda number: number,
    "divmod": lambda a, b: (a // b, a % b),
    "rdivmod": lambda b, a: (a // b, a % b),
    **{f.__name__: _on_fixed(f) for f in (int, float, hash, str, repr, format, round)},
    **{f.__name__: _on_fixed(f) for f in (operator.index, operator.invert)},
}
_BINARY = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor"
for _op in _BINARY.split():
    _METHODS[_op.rstrip("_")] = lambda a, b, op=_op: _arithmetic(op, a, b)
    _METHODS[f"r{_op.rstrip('_')}"] = lambda b, a, op=_op: _arithmetic(op, a, b)
for _name, _method in _METHODS.items():
    setattr(Number, f"__{_name}__", _method)


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which holds only true integers."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Shape((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Any:
        return Shape(tuple(self) * count)

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def numel(self) -> Any:
        return math.prod(self)
