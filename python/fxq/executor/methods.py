"""A tensor's attributes, operators and indexing, where they are not simply ops of the same name."""

import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor

from fxq._torch import Args, Kwargs, parse_to
from fxq.executor.functions import compares_objects, recorded_frame
from fxq.executor.overloads import is_cpu
from fxq.executor.proxies import Proxy, node_of, real, subject_of
from fxq.executor.sizes import Number, Shape, example_of, fixed
from fxq.executor.tensors import Tensors, aten
from fxq.executor.trace import ABSENT, Expect, Node

# The checks of the inputs settle these, for every tensor.
_FIXED = """dtype device layout ndim is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_nested dim
    is_quantized ndimension is_floating_point is_complex element_size itemsize"""
_VIEWS = {"T": "numpy_T", "mT": "mT", "data": "detach"}
_CASTS = {
    name: getattr(torch, name) for name in ("float", "double", "half", "bfloat16", "long", "int")
}
_CASTS |= {"bool": torch.bool, "byte": torch.uint8}
_SAME_IN_ATEN = "add sub mul matmul pow eq ne lt le gt ge neg abs"
_OPERATORS = {
    **{name: name for name in _SAME_IN_ATEN.split()},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def _size(tensors: Tensors, x: Proxy, dim: Any = None, of: str = "size") -> Any:
    sizes = getattr(real(x), of)()
    if dim is None:
        each = (tensors.number(of, size, x, axis) for axis, size in enumerate(sizes))
        return Shape(each) if of == "size" else tuple(each)
    return tensors.number(of, sizes[dim], x, fixed(dim) % len(sizes))


def _to(tensors: Tensors, x: Proxy, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    device, dtype, _, order = parse_to(*real(args), **real(kwargs))
    if not (device is None or is_cpu(device)):
        tensors.trace.refuse(f"it moves a tensor to {device}")
    dtype = dtype or real(x).dtype
    is_same = dtype == real(x).dtype and not copy and order is None
    return x if is_same else tensors.call("to", x, dtype, False, copy, order)


def _is_contiguous(
    tensors: Tensors, x: Proxy, memory_format: Any = torch.contiguous_format
) -> bool:
    answer = real(x).is_contiguous(memory_format=memory_format)
    return bool(tensors.number("is_contiguous", int(answer), x, memory_format))


def _contiguous(tensors: Tensors, x: Proxy, **order: Any) -> Any:
    """It gives `x` itself if it can, which is worth a check only where the code may notice."""
    is_itself = compares_objects(recorded_frame().f_code) and _is_contiguous(tensors, x, **order)
    return x if is_itself else tensors.call("contiguous", x, **order)


def _type(tensors: Tensors, x: Proxy, dtype: Any = None) -> Any:
    if type(dtype) is not torch.dtype:
        tensors.trace.refuse("it names the type of a tensor")
    return _to(tensors, x, dtype)


def _numel(tensors: Tensors, x: Proxy) -> Number:
    return tensors.number("numel", real(x).numel(), x)


METHODS: dict[str, Any] = {
    "size": _size,
    "stride": functools.partial(_size, of="stride"),
    "numel": _numel,
    "nelement": _numel,
    "is_contiguous": _is_contiguous,
    "contiguous": _contiguous,
    "to": _to,
    "type": _type,
    "type_as": _to,
    "cpu": _to,
    **{name: lambda t, x, dtype=dtype: _to(t, x, dtype) for name, dtype in _CASTS.items()},
}


def _expect_torchs_own(x: Proxy, name: str) -> None:
    recorder = subject_of(x).recorder
    found = recorder.in_class(recorder.trace.constant(Tensor), name)
    if found.value is not ABSENT:
        found.expects(Expect.IDENTICAL, found.value)
    code = getattr(found.value, "__code__", None)
    if code and not code.co_filename.startswith(torch.__path__[0]):
        recorder.trace.refuse(f"Tensor.{name} has been replaced")


def attribute(tensors: Tensors, x: Proxy, name: str) -> Any:
    subject = subject_of(x)
    _expect_torchs_own(x, name)
    if name in _FIXED.split():
        return getattr(subject.value, name)
    if name in METHODS:
        return functools.partial(METHODS[name], tensors, x)
    if name == "shape":
        return _size(tensors, x)
    if name in _VIEWS:
        return tensors.call(_VIEWS[name], x)
    if name == "requires_grad" or not hasattr(Tensor, name):
        if subject.read is None:
            return getattr(subject.value, name)
        if (found := subject.recorder.field(subject.read, name)) is ABSENT:
            raise AttributeError(name)
        return found
    if type(own := getattr(Tensor, name)) is types.FunctionType and name not in (
        "split",
        "unflatten",
    ):
        return types.MethodType(subject.recorder.wrap(tensors.trace.constant(own)), x)
    if not (callable(getattr(Tensor, name)) and name[0] != "_" and hasattr(aten, name)):
        tensors.trace.refuse(f"it asks a tensor for {name}")

    def method(*args: object, **kwargs: object) -> Any:
        translate = functools.partial(
            tensors.dispatch, getattr(aten, name), (x, *args), kwargs, True
        )
        return tensors.confirmed(getattr(Tensor, name), (x, *args), kwargs, translate)

    return method


def _indexed(tensors: Tensors, x: Proxy, index: Any) -> tuple[Any, list[Any]]:
    """The view that the plain indexes select, and the tensors that then index it."""
    parts, indexes, axis = list(index) if type(index) is tuple else [index], list[Any](), 0
    named = sum(part is not None and part is not ... for part in parts)
    spare = real(x).dim() - named
    for part in parts:
        if part is ...:
            axis, spare = axis + spare, 0
        elif part is None:
            x, axis = tensors.call("unsqueeze", x, axis), axis + 1
        elif type(example_of(part)) is int:
            x = tensors.call("select", x, axis, part)
        elif type(part) is slice:
            if not all(end is None for end in (part.start, part.stop, part.step)):
                step = 1 if part.step is None else part.step
                x = tensors.call("slice", x, axis, part.start, part.stop, step)
            axis += 1
        elif (node := node_of(part)) and node.rank and node.dtype in (torch.int64, torch.int32):
            indexes += [*[None] * (axis - len(indexes)), part]
            axis += 1
        else:
            tensors.trace.refuse(f"it indexes a tensor with a {type(real(part)).__name__}")
    return x, indexes


def _get(tensors: Tensors, x: Proxy, index: Any) -> Any:
    view, indexes = _indexed(tensors, x, index)
    if indexes:
        return tensors.call("index", view, indexes)
    return tensors.call("alias", x) if view is x else view


def _set(tensors: Tensors, x: Proxy, index: Any, value: Any) -> None:
    view, indexes = _indexed(tensors, x, index)
    if indexes:
        tensors.call("index_put_", view, indexes, value)
    else:
        tensors.call("copy_" if node_of(value) else "fill_", view, value)


def _operate(tensors: Tensors, name: str, x: Proxy, *args: Any) -> Any:
    if name in _OPERATORS:
        return tensors.call(_OPERATORS[name], x, *args)
    side, name = name[0], name[1:]
    if side == "i":
        return tensors.call(f"{_OPERATORS[name]}_", x, *args)
    if name in _COMMUTATIVE or name == "sub":
        return tensors.call("rsub" if name == "sub" else _OPERATORS[name], x, *args)
    if name == "truediv":
        return tensors.call("reciprocal", x) * args[0]
    return tensors.call(_OPERATORS[name], *args, x)


def special(tensors: Tensors, x: Proxy, name: str, args: Args, kwargs: Kwargs) -> Any:
    word = name.strip("_")
    _expect_torchs_own(x, name)
    if word in ("eq", "ne") and (args[0] is None or type(args[0]) is str):
        return NotImplemented
    if word in _OPERATORS or (word[0] in "ri" and word[1:] in _OPERATORS):
        translate = functools.partial(_operate, tensors, word, x, *args)
        return tensors.confirmed(getattr(Tensor, name, None), (x, *args), kwargs, translate)
    if word == "getitem":
        translate = functools.partial(_get, tensors, x, *args)
        return tensors.confirmed(operator.getitem, (x, *args), kwargs, translate)
    if word == "setitem":
        return _set(tensors, x, *args)
    if word == "len":
        return _size(tensors, x, 0)
    if word == "iter":
        return iter(tensors.call("unbind", x))
    if word != "bool" or real(x).numel() != 1:
        tensors.trace.refuse(f"it asks a tensor for {name}")
    truth = tensors.trace.add(Node("is_nonzero", (node_of(x),)))  # anew, since it may be written to
    return bool(Number(tensors.trace, int(bool(real(x))), truth, False))
