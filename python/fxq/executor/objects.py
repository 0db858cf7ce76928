"""Python's lookup of attributes and items, done step by step so that each read can be checked."""

import collections
import contextvars
import enum
import functools
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxq._torch import OP_HOLDERS
from fxq.executor.proxies import Proxy, Subject, real, subject_of
from fxq.executor.sizes import Number, Shape, fixed, source_of
from fxq.executor.trace import ABSENT, Access, Expect, Node, Read, Trace, order_of
from fxq.nn.quantized.tensor_subclass import WeightSubclass
from fxq.ops import native

_VALUES = (
    *(types.NoneType, bool, int, float, str, bytes, types.EllipsisType, types.CodeType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, np.float64, np.int64),
)
C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
# These are told apart by what they are, and not by what they hold.
_FIXTURES = (
    *(type, types.ModuleType, enum.Enum, types.BuiltinFunctionType, types.UnionType, *C_METHODS),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, *OP_HOLDERS),
)
_FROZEN = (types.FunctionType, types.MethodType, types.CellType, type)
_FROZEN_PARTS = (functools.partial, property, staticmethod, classmethod)
_FIELDS = (types.MemberDescriptorType, type(collections.namedtuple("_", "a").a))  # type: ignore[attr-defined]
# The classes whose own lookup of attributes is known to be the usual one.
_ORDINARY = (
    *(
        object,
        dict,
        list,
        tuple,
        set,
        frozenset,
        str,
        int,
        collections.OrderedDict,
        types.ModuleType,
    ),
    *(types.SimpleNamespace, types.FunctionType, types.BuiltinFunctionType, contextvars.ContextVar),
    *(*_FROZEN_PARTS, *C_METHODS),
)


def is_value(value: object) -> bool:
    """Whether it cannot change, so that the recorded code may have it as it is."""
    return type(value) in _VALUES or (type(value) is tuple and all(map(is_value, value)))


class Objects:
    """Makes the proxies of one recording, and finds what is in them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._proxies: dict[int, Proxy] = {}  # of fixtures
        self._firsts: dict[int, Read] = {}  # that have found each other object
        self._wrapped: dict[Read, Any] = {}

    def forget(self) -> None:
        """Lets go of the call's tensors now, and not when the garbage collector finds them."""
        for read in self.trace.reads.values():
            read.value = None
        for table in (
            self._proxies,
            self._firsts,
            self._wrapped,
            self.trace.reads,
            self.trace.writes,
        ):
            table.clear()

    def wrap(self, read: Read) -> Any:
        """Gives what a read has found as the recorded code is to see it, and guards that."""
        if read not in self._wrapped:
            self._wrapped[read] = self._wrap(read, read.value, type(read.value))
        return self._wrapped[read]

    def _wrap(self, read: Read, value: Any, kind: type) -> Any:
        if kind is int and abs(value) < 2**31:
            return Number(self.trace, value, read.expects(Expect.INT), read.is_static)
        if value is ABSENT:
            return value
        if kind in _VALUES:
            return read.expects(Expect.EQUAL, value).value
        if issubclass(kind, type) and issubclass(value, BaseException):  # for `except`
            return read.expects(Expect.IDENTICAL, value).value
        if kind in (tuple, torch.Size) and not value:
            return (tuple if kind is tuple else Shape)(read.expects(Expect.EQUAL, value).value)
        if kind is types.MethodType:
            read.expects(Expect.INSTANCE, kind)
            return kind(self.field(read, "__func__"), self.field(read, "__self__"))
        if kind is object or issubclass(kind, _FIXTURES):
            read.expects(Expect.IDENTICAL, value)
            return self.fixture(value)
        if (first := self._firsts.setdefault(id(value), read)) is not read:
            read.expects(Expect.SAME, first).is_static &= first.is_static
            return self.wrap(first)
        if kind in (Tensor, nn.Parameter):
            return Proxy(Subject(self, value, read, self._input(read, value)))
        is_graph = issubclass(kind, fx.GraphModule)  # of which each has a class of its own
        read.expects(Expect.OBJECT, None if is_graph else kind)
        if kind in (tuple, torch.Size):
            return (tuple if kind is tuple else Shape)(self.items_at(read))
        proxy = Proxy(Subject(self, value, read))
        if is_graph:
            self.wrap(self.in_class(self.class_of(proxy), "graph"))
        return proxy

    def _input(self, read: Read, tensor: Tensor) -> Node:
        if not native.is_plain_tensor(tensor):
            read.expects(Expect.OTHER_TENSOR)
            self.trace.refuse("a tensor needs a gradient, or is not a dense one on the CPU")
        read.expects(Expect.TENSOR, (tensor.dtype, tensor.dim()))
        return self.trace.add(
            Node("input", (read,), tensor.dtype, tensor.dim(), order_of(tensor), True)
        )

    def fixture(self, value: object) -> Proxy:
        if id(value) not in self._proxies:
            self._proxies[id(value)] = Proxy(Subject(self, value, self.trace.constant(value)))
        return self._proxies[id(value)]

    def field(self, read: Read, name: str) -> Any:
        """An attribute that is kept in C."""
        owner = read.value
        try:
            value = getattr(owner, name) if isinstance(owner, type) else _generic(owner, name)
        except (AttributeError, ValueError):  # the second is an empty cell's
            value = ABSENT
        is_stable = issubclass(type(owner), (*_FROZEN, *_FROZEN_PARTS))
        is_stable |= issubclass(type(owner), WeightSubclass) and name in ("dtype", "shape", "ndim")
        return self.wrap(self.trace.read(Access.ATTRIBUTE, read, name, value, is_stable))

    # ---- Containers

    def length_at(self, read: Read) -> Any:
        kind = next(k for k in (dict, list, tuple) if isinstance(read.value, k))
        return self.wrap(self.trace.read(Access.LENGTH, read, None, kind.__len__(read.value)))

    def _key_for(self, key: Any) -> tuple[Any, Any]:
        """How a read names a key, and its value. Layers that differ in an index so share one."""
        if type(key) is Number and type(source := source_of(key)) is Read:
            return source, source.value
        if type(key) is Proxy and (read := subject_of(key).read) and read.access is Access.CONSTANT:
            return read, read.value
        if not is_value(key := tuple(map(fixed, key)) if type(key) is tuple else fixed(key)):
            self.trace.refuse("it looks an object up")
        return key, key

    def item_at(self, read: Read, key: Any) -> Any:
        if type(key) is str and (found := self.trace.reads.get((Access.ITEM, read, key))):
            return self.wrap(found)
        name, key = self._key_for(key)
        if isinstance(whole := read.value, dict):
            return self.wrap(self.trace.read(Access.ITEM, read, name, dict.get(whole, key, ABSENT)))
        kind: Any = list if isinstance(whole, list) else tuple
        size = kind.__len__(whole)
        value = kind.__getitem__(whole, key) if -size <= key < size else ABSENT
        return self.wrap(self.trace.read(Access.INDEX, read, name, value))

    def items_at(self, read: Read) -> list[Any]:
        return [self.item_at(read, index) for index in range(fixed(self.length_at(read)))]

    def entry(self, table: Proxy, key: Any) -> Any:
        """A dict's, after what the recorded code has written to it."""
        subject = subject_of(table)
        for name, value in reversed(subject.written):
            if name == key:
                return value
        return ABSENT if subject.read is None else self.item_at(subject.read, key)

    def set_entry(self, table: Proxy, key: Any, value: object) -> None:
        subject = subject_of(table)
        if type(subject.value) not in (dict, collections.OrderedDict):
            self.trace.refuse(f"it writes to a {type(subject.value).__name__}")
        self.note_write(table, key, value)

    def note_write(self, container: Proxy, *parts: Any) -> None:
        """Of a key and a value to a dict, or of an item to the end of a list."""
        subject = subject_of(container)
        if subject.known.get("is_viewed"):
            self.trace.refuse("it changes a container that it may be going through")
        subject.written.append(parts)
        if subject.read is not None:
            self.trace.writes.append((container, *parts))

    # ---- Attributes

    def class_of(self, proxy: Proxy) -> Read:
        subject = subject_of(proxy)
        if (found := subject.known.get("class")) is None:
            if subject.read and issubclass(kind := type(subject.value), fx.GraphModule):
                found = self.trace.read(Access.TYPE, subject.read, None, kind)
            subject.known["class"] = found = found or self.trace.constant(type(subject.value))
        return found

    def in_class(self, cls: Read, name: str) -> Read:
        """The caller must guard it, as `wrap` does."""
        if found := self.trace.reads.get((Access.CLASS_ATTRIBUTE, cls, name)):
            return found
        tables = map(vars, cls.value.__mro__)
        value = next((table[name] for table in tables if name in table), ABSENT)
        return self.trace.read(Access.CLASS_ATTRIBUTE, cls, name, value)

    def vars_of(self, proxy: Proxy) -> Proxy | None:
        subject = subject_of(proxy)
        if "vars" not in subject.known:
            if not type(subject.value).__dictoffset__:
                table = None
            elif subject.read is None:
                table = Proxy(Subject(self, {}))
            else:
                value = _generic(subject.value, "__dict__")
                table = self.wrap(self.trace.read(Access.VARS, subject.read, None, value))
            subject.known["vars"] = table
        return subject.known["vars"]

    def bound(self, found: Read, instance: Proxy | None, cls: Read) -> Any:
        """What an attribute of a class is on an instance, or without one on the class."""
        member, kind = self.wrap(found), type(found.value)
        if kind is staticmethod:
            return self.field(found, "__func__")
        if kind is classmethod:
            return types.MethodType(self.field(found, "__func__"), self.fixture(cls.value))
        if not hasattr(kind, "__get__") or kind is types.MethodType:
            return member
        if kind is property and instance is not None:
            return self.field(found, "fget")(instance)
        if type(getattr(kind, "__get__", None)) is types.FunctionType:
            return member.__get__(instance, self.fixture(cls.value))
        if kind is not types.FunctionType and kind not in C_METHODS:
            self.trace.refuse(f"it reads a {kind.__name__}")
        return member if instance is None else types.MethodType(member, instance)

    def plain_attribute(self, proxy: Proxy, name: str) -> Any:
        """As `object.__getattribute__` finds it."""
        subject, cls = subject_of(proxy), self.class_of(proxy)
        if name == "__class__":
            return self.class_proxy(proxy)
        if name == "__dict__" and (table := self.vars_of(proxy)) is not None:
            return table
        found = self.in_class(cls, name)
        kind = type(found.value)
        if subject.read and (kind in _FIELDS or (kind is types.GetSetDescriptorType)):
            self.wrap(found)
            value = self.field(subject.read, name)
        else:
            table = None if hasattr(kind, "__set__") else self.vars_of(proxy)
            value = ABSENT if table is None else self.entry(table, name)
            if value is ABSENT:
                return self._present(self.bound(found, proxy, cls), name)
            self.wrap(found)  # a property that came in its place would win
        return self._present(value, name)

    @staticmethod
    def _present(value: Any, name: str) -> Any:
        if value is ABSENT:
            raise AttributeError(name)
        return value

    def class_proxy(self, proxy: Proxy) -> Any:
        cls = self.class_of(proxy)
        return self.wrap(cls) if cls.access is Access.TYPE else self.fixture(cls.value)

    def object_attribute(self, proxy: Proxy, name: str) -> Any:
        subject, cls = subject_of(proxy), self.class_of(proxy)
        if issubclass(cls.value, OP_HOLDERS):  # which make their attributes on demand, once
            return self.wrap(self.trace.constant(getattr(subject.value, name)))
        if issubclass(cls.value, type):
            return self._class_attribute(subject.read, name)
        own = self.in_class(cls, "__getattribute__")
        if getattr(own.value, "__objclass__", object) not in _ORDINARY:
            self.trace.refuse(f"it looks into a {cls.value.__name__}")
        try:
            if type(real(self.wrap(own))) is types.WrapperDescriptorType:
                return self.plain_attribute(proxy, name)
            return self.bound(own, proxy, cls)(name)
        except AttributeError:
            fallback = self.bound(self.in_class(cls, "__getattr__"), proxy, cls)
            if fallback is ABSENT and issubclass(cls.value, types.ModuleType):
                fallback = self.entry(self.vars_of(proxy), "__getattr__")  # type: ignore[arg-type]
            if fallback is ABSENT:
                raise
        return fallback(name)

    def _class_attribute(self, cls: Read, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__module__") or isinstance(
            cls.value, enum.EnumType
        ):
            return self._present(self.field(cls, name), name)
        found = self.in_class(cls, name)
        if found.value is ABSENT and (
            hasattr(type(cls.value), name) or hasattr(type(cls.value), "__getattr__")
        ):
            self.trace.refuse(f"it asks a class for {name}")
        return self._present(self.bound(found, None, cls), name)

    def set_plain_attribute(self, proxy: Proxy, name: str, value: object) -> None:
        """As `object.__setattr__` does."""
        found, table = self.in_class(self.class_of(proxy), name), self.vars_of(proxy)
        self.wrap(found)
        if type(found.value) is property:
            self.field(found, "fset")(proxy, value)
        elif table is None or hasattr(type(found.value), "__set__"):
            self.trace.refuse(f"it sets {name}")
        else:
            self.set_entry(table, name, value)


_generic = object.__getattribute__
