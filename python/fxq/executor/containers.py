"""The methods of dicts, lists, tuples and sets, on their proxies."""

import collections
from typing import Any

from fxq.executor.objects import Objects, is_value
from fxq.executor.proxies import Proxy, real, subject_of
from fxq.executor.trace import ABSENT, Access, Expect

KINDS = (dict, collections.OrderedDict, list, tuple, set, frozenset)
# These only read, so a copy can answer them. Those of the second kind go on reading afterwards.
_READING = """copy index count issubset issuperset union intersection __len__ __contains__ __eq__
    __ne__ __getitem__ __add__ __mul__ __rmul__ __or__ __ror__ __and__ __rand__ __sub__ __rsub__"""
_VIEWING = ("keys", "values", "items", "__iter__", "__reversed__")


def copy_of(objects: Objects, proxy: Proxy) -> Any:
    """A container of the recorded code's own, with the same items."""
    subject, trace = subject_of(proxy), objects.trace
    whole, read = subject.value, subject.read
    if isinstance(whole, list | tuple):
        if subject.written:
            trace.refuse("it reads a list that it has added to")
        return (list if isinstance(whole, list) else tuple)(objects.items_at(read))
    if type(whole).__iter__ not in (kind.__iter__ for kind in KINDS):
        trace.refuse(f"it goes through a {type(whole).__name__}")
    keys = tuple(whole) if isinstance(whole, dict) else frozenset(whole)
    if not all(is_value(key) and not (type(key) is int and key >= 2**32) for key in keys):
        trace.refuse("it goes through keys that are objects, or their addresses")
    if read is not None:
        is_stable = len(keys) < 2 or not isinstance(whole, collections.OrderedDict)  # `move_to_end`
        trace.read(Access.KEYS, read, None, keys, is_stable).expects(Expect.EQUAL, keys)
    if isinstance(whole, dict):
        return {key: objects.item_at(read, key) for key in keys} | dict(subject.written)
    return whole.copy()  # in the same order


def _of_dict(objects: Objects, name: str, table: Proxy, key: Any, *rest: Any) -> Any:
    if name == "__setitem__":
        return objects.set_entry(table, key, *rest)
    found = objects.entry(table, key)
    if name == "__contains__":
        return found is not ABSENT
    if found is not ABSENT:
        return found
    if name == "get":
        return rest[0] if rest else None
    if hasattr(type(real(table)), "__missing__"):
        objects.trace.refuse("a dict makes a missing item")
    raise KeyError(real(key))


def call_method(objects: Objects, name: str, proxy: Proxy, *args: Any) -> Any:
    subject = subject_of(proxy)
    whole, is_untouched = subject.value, subject.read is not None and not subject.written
    if isinstance(whole, dict) and name in ("__getitem__", "__setitem__", "__contains__", "get"):
        return _of_dict(objects, name, proxy, *args)
    if name == "__len__" and is_untouched and isinstance(whole, dict | list | tuple):
        return objects.length_at(subject.read)
    if name == "__getitem__" and is_untouched and type(real(args[0])) is int:
        if (found := objects.item_at(subject.read, *args)) is ABSENT:
            raise IndexError(real(args[0]))
        return found
    if name == "append" and isinstance(whole, list):
        return objects.note_write(proxy, *args)
    if name in _VIEWING:
        subject.known["is_viewed"] = True
    elif name not in _READING.split() or (
        name == "copy" and type(whole) is collections.OrderedDict
    ):
        objects.trace.refuse(f"it calls {name} of a {type(whole).__name__}")
    if name != "__contains__":
        args = tuple(copy_of(objects, a) if is_container(a) else a for a in args)
    return getattr(copy_of(objects, proxy), name)(*args)


def is_container(value: object) -> bool:
    return type(value) is Proxy and type(subject_of(value).value) in KINDS
