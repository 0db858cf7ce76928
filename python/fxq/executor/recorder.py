"""Runs a forward on proxies, and so learns all that it reads, computes and writes.

The code that runs is the user's own, so there is no list of what it may look like. It can reach the
world only through a proxy, and whatever a proxy does not know how to repeat is refused.
"""

import contextvars
import enum
import functools
import types
from typing import Any

import torch

from fxq._torch import OP_HOLDERS, Args, Function, Kwargs, aten_name_of, is_operator
from fxq.executor import containers, methods
from fxq.executor.functions import is_plain_operator, twin_of
from fxq.executor.intrinsics import INTRINSICS, STAND_INS, plain_arguments, query
from fxq.executor.objects import C_METHODS, Objects, is_value
from fxq.executor.proxies import Proxy, Subject, node_of, real, subject_of
from fxq.executor.sizes import fixed
from fxq.executor.tensors import Tensors, aten
from fxq.executor.trace import ABSENT, Access, Refusal, Trace

_REFLECTED = ("__radd__", "__ror__", "__rand__", "__rsub__", "__rxor__")
_CACHED = type(functools.cache(abs))


def _overriding(callee: Any, values: Args) -> list[Any]:
    """The subclasses of Tensor among the arguments of one of torch's own functions."""
    found = [
        v
        for v in values
        if type(v) is Proxy and not node_of(v) and isinstance(real(v), torch.Tensor)
    ]
    if not found or type(callee) not in (types.BuiltinFunctionType, types.MethodDescriptorType):
        return []
    is_method = getattr(torch.Tensor, callee.__name__, None) is callee
    return found if is_method or aten_name_of(callee) else []


class Recorder(Objects):
    def __init__(self) -> None:
        super().__init__(Trace())
        self.tensors = Tensors(self)
        self.grad_mode: bool | None = None  # where the code has switched it
        self._variables: dict[object, list[tuple[Any, ...]]] = {}  # with their tokens and values

    def run(self, function: Function, module: object, args: Args, kwargs: Kwargs) -> Any:
        """Returns the result's proxy, unless the trace has a refusal. Nothing has changed."""
        trace = self.trace
        try:
            query(self, torch.get_default_dtype)
            owner, positional, keywords = (
                self.wrap(trace.read(Access.GIVEN, None, number, value, is_stable=number == 0))
                for number, value in enumerate((module, args, kwargs))
            )
            keywords = containers.copy_of(self, keywords)
            result = self.wrap(trace.constant(function))(owner, *positional, **keywords)
            if self.grad_mode is not None or any(self._variables.values()):
                trace.refuse("it leaves gradients off, or a context variable set")
            return result
        except (Refusal, Exception) as error:
            trace.refusal = trace.refusal or f"it raised {error!r}"
        finally:
            self.tensors.restore_inputs()
        return None

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if subject_of(proxy).node is None:
            return self.object_attribute(proxy, name)
        if name == "__class__":
            return INTRINSICS[id(type)](self, proxy)
        return methods.attribute(self.tensors, proxy, name)

    def special(self, proxy: Proxy, name: str, args: Args, kwargs: Kwargs) -> Any:
        """A method that Python's syntax calls, such as `__len__`."""
        subject = subject_of(proxy)
        if subject.node is not None:
            return methods.special(self.tensors, proxy, name, args, kwargs)
        if name == "__call__":
            return self._call(proxy, args, kwargs)
        cls = self.class_of(proxy)
        if name in _REFLECTED and containers.is_container(proxy) and not is_plain_operator():
            # Python would take its result in place of changing the container on the left.
            return NotImplemented if name == "__radd__" else self.trace.refuse("it merges in place")
        if name == "__hash__" and issubclass(cls.value, enum.Enum | type):
            return hash(subject.value)
        if name in ("__or__", "__ror__") and issubclass(cls.value, type):
            return proxy, args[0] or type(None)  # which `isinstance` takes for their union
        if (method := self.bound(self.in_class(cls, name), proxy, cls)) is not ABSENT:
            return method(*args, **kwargs)
        if name == "__bool__":
            has_length = self.wrap(self.in_class(cls, "__len__")) is not ABSENT
            return not has_length or self.special(proxy, "__len__", (), {}) != 0
        if name == "__contains__":
            return args[0] in iter(proxy)
        if name == "__radd__" and containers.is_container(proxy):
            return args[0] + containers.copy_of(self, proxy)
        return self.trace.refuse(f"it asks a {cls.value.__name__} for {name}")

    def _call(self, proxy: Proxy, args: Args, kwargs: Kwargs) -> Any:
        subject = subject_of(proxy)
        callee, kind = subject.value, type(subject.value)
        if handler := INTRINSICS.get(id(callee)):
            self.trace.pin(subject.read)
            return handler(self, *args, **kwargs)
        if kind is types.FunctionType:
            if simpler := STAND_INS.get(callee.__code__):
                self.field(subject.read, "__code__")
                proxy = self.wrap(self.trace.constant(simpler))
            return twin_of(self, proxy)(*args, **kwargs)
        if subclass := _overriding(callee, (*args, *kwargs.values())):
            return subclass[0].__torch_function__(proxy, (), args, kwargs)
        if kind in C_METHODS:
            return self._call_c_method(callee, args, kwargs)
        if kind is types.BuiltinFunctionType:
            return self._call_builtin(callee, args, kwargs)
        if issubclass(kind, OP_HOLDERS) and is_operator(callee):
            return self.tensors.dispatch(callee, args, kwargs)
        if issubclass(kind, type):
            return self._instantiate(proxy, args, kwargs)
        if kind is _CACHED and not kwargs:
            return query(self, self.trace.pin(subject.read), *plain_arguments(self, args))
        cls = self.class_of(proxy)
        return self.bound(self.in_class(cls, "__call__"), proxy, cls)(*args, **kwargs)

    def _call_builtin(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        if callee is object.__new__ and not hasattr(real(args[0]), "__del__"):
            return Proxy(Subject(self, callee(real(args[0]))))
        if (name := aten_name_of(callee)) is None:
            self.trace.refuse(f"it calls {callee.__qualname__}")
        if name in ("numel", "is_floating_point", "is_complex"):
            return getattr(args[0], name)()
        translate = functools.partial(self.tensors.dispatch, getattr(aten, name), args, kwargs)
        return self.tensors.confirmed(callee, args, kwargs, translate)

    def _call_c_method(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        name, owner, (first, *rest) = callee.__name__, callee.__objclass__, args
        if type(first) is not Proxy:
            return callee(*args, **kwargs)
        if node_of(first):
            return getattr(first, name)(*rest, **kwargs)
        if name == "__getattribute__":
            return self.plain_attribute(first, *rest)
        if name == "__setattr__" and not isinstance(real(first), type):
            return self.set_plain_attribute(first, *rest)
        if owner in containers.KINDS and not kwargs:
            return containers.call_method(self, name, first, *rest)
        if owner is object and name in ("__eq__", "__ne__", "__hash__", "__init__"):
            return self._as_any_object(name, first, *rest)
        if owner is functools.partial and name == "__call__":
            return first.func(*first.args, *rest, **{**first.keywords, **kwargs})
        read = subject_of(first).read
        if owner is contextvars.ContextVar and name in ("get", "set", "reset"):
            return self._use_variable(name, self.trace.pin(read), *rest)
        if owner in (str, int) and isinstance(read.value, enum.Enum):
            values = [real(v) if isinstance(real(v), enum.Enum) else fixed(v) for v in rest]
            if all(isinstance(v, enum.Enum) or is_value(v) for v in values):
                return callee(read.value, *values)
        return self.trace.refuse(f"it calls {callee.__qualname__}")

    def _use_variable(self, name: str, variable: Any, *args: Any) -> Any:
        """A value that is set must be reset too, and so never needs to reach the real variable."""
        values = self._variables.setdefault(variable, [])
        if name == "set":
            values.append((token := object(), *args))
            return token
        if name == "reset":
            if not values or values.pop()[0] is not args[0]:
                self.trace.refuse("it resets a context variable out of turn")
            return None
        if values:
            return values[-1][1]
        return query(self, contextvars.ContextVar.get, variable, *plain_arguments(self, args))

    def _as_any_object(self, name: str, proxy: Proxy, *rest: Any) -> Any:
        if name == "__ne__":
            is_equal = self.special(proxy, "__eq__", rest, {})
            return is_equal if is_equal is NotImplemented else not is_equal
        if name == "__eq__":
            return proxy is rest[0] or NotImplemented
        return id(real(proxy)) if name == "__hash__" else None

    def _instantiate(self, cls: Proxy, args: Args, kwargs: Kwargs) -> Any:
        """The new object lives in its proxy alone, so it cannot be kept or returned."""
        if type(real(cls)).__call__ is not type.__call__:
            self.trace.refuse(f"it makes a {real(cls).__name__}")
        made: Any = cls.__new__(cls, *args, **kwargs)  # type: ignore[arg-type]
        if isinstance(real(made), real(cls)):
            self.special(made, "__init__", args, kwargs)
        return made
