"""Pickles fxq's own records as versioned plain data.

A record is stored as its kind's name, a version and a dict, so its class is free to move. To change
what the fields of a kind mean, raise `VERSION` and have `restore` upgrade the older ones.
"""

import enum
import operator
from collections.abc import Callable
from functools import partial

from fxq.errors import FileError

VERSION = 1
_KINDS: dict[str, Callable[..., object]] = {}


def restore(kind: str, version: int, *arguments: str) -> object:
    """Makes an empty record for pickle to fill. Pickles name this function, so it cannot move."""
    if version > VERSION or kind not in _KINDS:
        raise FileError(f"This pickle holds a {kind} from a newer fxq. Upgrade fxq.")
    return _KINDS[kind](*arguments)


def add_kind(kind: str, make: Callable[..., object]) -> None:
    _KINDS.setdefault(kind, make)


class Stored:
    """The base of a dataclass or an enum that is pickled in this way."""

    def __init_subclass__(cls) -> None:
        is_enum = issubclass(cls, enum.Enum)
        add_kind(cls.__name__, partial(operator.getitem if is_enum else object.__new__, cls))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        if isinstance(self, enum.Enum):
            return restore, (type(self).__name__, VERSION, self.name)
        return restore, (type(self).__name__, VERSION), self.__getstate__()
