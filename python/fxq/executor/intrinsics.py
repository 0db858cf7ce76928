"""The functions and classes that have no Python code to record, and what each does on proxies."""

import builtins
import functools
import inspect
import itertools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from fxq._torch import HAS_TORCH_FUNCTION, STATE_QUERIES, Function, set_grad_enabled, tree_leaves
from fxq.executor.functions import recorded_frame, twin_of
from fxq.executor.objects import Objects, is_value
from fxq.executor.overloads import dtype_for
from fxq.executor.proxies import Proxy, node_of, real, subject_of
from fxq.executor.sizes import Number, Shape, as_real, fixed, truncated
from fxq.executor.trace import ABSENT, Access

_BUILTINS = """abs all any bool dict divmod enumerate filter frozenset getattr hasattr iter
    list map max min next pow range reversed round set setattr slice sorted str sum tuple zip"""
_OPERATORS = """add sub mul truediv floordiv mod pow matmul neg eq ne lt le gt ge getitem setitem
    iadd isub imul itruediv and_ or_ not_ is_ is_not contains truth index"""
# These do nothing but use their arguments, as Python code could.
_PURE = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(getattr(itertools, name) for name in ["chain", "repeat", "islice", "product", "accumulate"]),
    *(
        function
        for function in vars(math).values()
        if isinstance(function, types.BuiltinFunctionType)
    ),
    *(functools.reduce, functools.partial, torch.finfo, torch.iinfo, torch.device),
]
# By the identity of what they stand for. Each takes the recorder first.
INTRINSICS: dict[int, Function] = {
    id(function): lambda _, /, *args, call=function, **kwargs: call(*args, **kwargs)
    for function in _PURE
}
STAND_INS: dict[types.CodeType, Function] = {}


def intrinsic(*functions: object) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        INTRINSICS.update(dict.fromkeys(map(id, functions), handler))
        return handler

    return register


def stands_in_for(function: Function) -> Callable[[Function], Function]:
    """Marks code to record in place of a function whose own bookkeeping cannot be."""
    return lambda simpler: STAND_INS.setdefault(function.__code__, simpler)


def assumes(test: Function, subject: object) -> bool:
    """Asks `test(subject)` for a verdict, and for the containers and the `TensorWatch` it rests on.

    A recording is not shown how the test works. It is asked again only when one of those changes.
    """
    return test(subject)[0]


def refuse(reason: str) -> None:
    """Leaves to Python a call that is being recorded."""


@intrinsic(assumes)
def _assumes(recorder: Any, test: Proxy, subject: Proxy) -> bool:
    """The test sees the objects as they are, without the writes that are still to come."""
    verdict, containers, tensors = real(test)(real(subject))
    written = {id(real(write[0])) for write in recorder.trace.writes}
    if (written and written & set(map(id, containers))) or recorder.tensors.written & set(
        tensors.storages()
    ):
        recorder.trace.refuse("it changes a module before a graph runs")
    read = recorder.trace.read(Access.ASSUMPTION, subject_of(subject).read, real(test), verdict)
    return recorder.wrap(read)


@intrinsic(refuse)
def _refuse(objects: Objects, reason: str) -> None:
    objects.trace.refuse(reason)


def query(objects: Objects, function: Function, *args: Any) -> Any:
    """Calls a function that only looks at some state. Each replay calls it again."""
    parent = objects.trace.constant(function)
    try:
        value = function(*args)
    except Exception:  # which the code may catch
        objects.trace.read(Access.CALL, parent, args, ABSENT, is_stable=False)
        raise
    return objects.wrap(objects.trace.read(Access.CALL, parent, args, value, is_stable=False))


def plain_arguments(objects: Objects, args: Any) -> Any:
    args = tuple(map(fixed, args))
    if not is_value(args):
        objects.trace.refuse("it passes an object to a function that keeps state")
    return args


for _function in STATE_QUERIES:
    intrinsic(_function)(lambda o, *args, f=_function: query(o, f, *plain_arguments(o, args)))


@intrinsic(torch.is_grad_enabled)
def _is_grad_enabled(recorder: Any) -> bool:
    mode = recorder.grad_mode
    return query(recorder, torch.is_grad_enabled) if mode is None else mode


@intrinsic(set_grad_enabled)
def _set_grad_enabled(recorder: Any, mode: bool) -> None:
    """No tensor needs a gradient, so turning them off changes nothing."""
    outside = query(recorder, torch.is_grad_enabled)
    if mode and not outside:
        recorder.trace.refuse("it turns gradients on")
    recorder.grad_mode = None if mode == outside else mode


@intrinsic(*HAS_TORCH_FUNCTION)
def _has_torch_function(objects: Objects, *args: Any) -> bool:
    values = args[0] if len(args) == 1 and type(args[0]) in (tuple, list) else args
    if any(not node_of(v) and hasattr(type(real(v)), "__torch_function__") for v in values):
        objects.trace.refuse("it computes with a subclass of Tensor")
    return False


def _classes(classes: Any) -> Any:
    return tuple(map(_classes, classes)) if type(classes) is tuple else real(classes)


def _shallow(value: Any) -> Any:
    return (
        torch.Size()
        if type(value) is Shape
        else value
        if type(value) in (tuple, list, dict)
        else real(value)
    )


@intrinsic(isinstance)
def _isinstance(objects: Objects, value: Any, classes: Any) -> bool:
    if any(
        vars(cls).get("_is_protocol")
        for cls in tree_leaves(_classes(classes))
        if isinstance(cls, type)
    ):
        objects.trace.refuse("it tests for a protocol")
    if node_of(value) and _classes(classes) is not torch.Tensor:
        _type(objects, value)  # a parameter passes the same checks as a tensor
    return isinstance(_shallow(value), _classes(classes))


@intrinsic(issubclass)
def _issubclass(objects: Objects, cls: Any, classes: Any) -> bool:
    return issubclass(real(cls), _classes(classes))


@intrinsic(type)
def _type(objects: Objects, value: Any) -> Any:
    if type(value) is Proxy and not node_of(value):
        return objects.class_proxy(value)
    if node_of(value) and (read := subject_of(value).read):
        return objects.wrap(objects.trace.read(Access.TYPE, read, None, type(real(value))))
    return objects.wrap(objects.trace.constant(type(_shallow(value))))


class _Address:
    """What `id` gives. It tells objects apart, as a key does, and is no number."""

    def __init__(self, objects: Objects, proxy: Proxy) -> None:
        self._trace, self._proxy = objects.trace, proxy

    def __hash__(self) -> int:
        return hash(id(real(self._proxy)))

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Address:
            self._trace.refuse("it compares an address with a number")
        return self._proxy is other._proxy


@intrinsic(id)
def _id(objects: Objects, value: Any) -> _Address:
    if type(value) is not Proxy:
        objects.trace.refuse("it asks for the address of a value")
    return _Address(objects, value)


@intrinsic(inspect.signature)
def _signature(objects: Objects, function: Any) -> inspect.Signature:
    """Working one out takes far more code than the layer that asks for it."""
    is_method = type(function) is types.MethodType
    plain = function.__func__ if is_method else function
    if type(real(plain)) is not types.FunctionType or vars(real(plain)):
        objects.trace.refuse("it asks for the signature of a wrapper")
    twin = twin_of(objects, plain)
    return inspect.signature(types.MethodType(twin, ...) if is_method else twin)


@intrinsic(callable)
def _callable(objects: Objects, value: Any) -> bool:
    return callable(_shallow(value))


@intrinsic(vars)
def _vars(objects: Objects, value: Proxy) -> Any:
    return value.__dict__


@intrinsic(len)
def _len(recorder: Any, value: Any) -> Any:
    return recorder.special(value, "__len__", (), {}) if type(value) is Proxy else len(value)


@intrinsic(int)
def _int(objects: Objects, value: Any) -> Any:
    return truncated(value) if type(value) is Number else int(value)


@intrinsic(float)
def _float(objects: Objects, value: Any) -> Any:
    return as_real(value) if type(value) is Number else float(value)


@intrinsic(torch.Size)
def _size(objects: Objects, sizes: Any = ()) -> Shape:
    return Shape(sizes)


def _all_fixed(objects: Objects, data: Any) -> Any:
    if type(data) in (tuple, list, Shape):
        return [_all_fixed(objects, item) for item in data]
    return plain_arguments(objects, [data])[0]


@intrinsic(torch.tensor)
def _tensor(recorder: Any, data: Any, **options: Any) -> Proxy:
    options["dtype"] = dtype_for(options.get("dtype"))
    plain_arguments(recorder, options.values())
    value = torch.tensor(_all_fixed(recorder, data), **options)
    if not value.is_cpu or value.requires_grad:
        recorder.trace.refuse("it makes a tensor that is not plain")
    return recorder.tensors.constant(value)


class _Super:
    def __init__(self, objects: Objects, after: type, instance: Proxy) -> None:
        object.__setattr__(self, "parts", (objects, after, instance))

    def __getattribute__(self, name: str) -> Any:
        objects, after, instance = object.__getattribute__(self, "parts")
        is_class = isinstance(real(instance), type)
        cls = subject_of(instance).read if is_class else objects.class_of(instance)
        bases = cls.value.__mro__
        for base in bases[bases.index(after) + 1 :]:
            found = objects.in_class(objects.trace.constant(base), name)
            objects.wrap(found)
            if name in vars(base):
                return objects.bound(found, None if is_class else instance, cls)
        raise AttributeError(name)


@intrinsic(super)
def _super(objects: Objects, *args: Any) -> _Super:
    if not args:
        frame = recorded_frame()
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    if type(args[1]) is not Proxy or node_of(args[1]):
        objects.trace.refuse("it calls super on a value")
    return _Super(objects, real(args[0]), args[1])
