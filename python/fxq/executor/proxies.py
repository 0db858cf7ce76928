"""What recorded code gets in place of real objects and tensors. Each use goes to the recorder."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fxq.executor.sizes import Number, Shape, example_of
from fxq.executor.trace import Node, Read

_BINARY = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_OTHERS = """eq ne lt le gt ge neg pos abs invert bool int float index hash len iter next reversed
    contains getitem setitem delitem setattr delattr call enter exit repr str format round trunc
    floor ceil complex bytes dir"""
_SPECIAL = [f"__{side}{name}__" for name in _BINARY.split() for side in ("", "r", "i")]
_SPECIAL += [f"__{name}__" for name in _OTHERS.split()]


@dataclass(eq=False, slots=True)
class Subject:
    """What a proxy stands for."""

    recorder: Any
    value: Any
    read: Read | None = None  # None for what the recorded code has made itself
    node: Node | None = None  # set for a tensor
    written: list[tuple[Any, ...]] = field(default_factory=list)  # in order
    known: dict[str, Any] = field(default_factory=dict)  # what the recorder has worked out


class Proxy:
    """There is one for each object, so `is` gives the true answer."""

    __slots__ = ("subject",)

    def __init__(self, subject: Subject) -> None:
        _SLOT.__set__(self, subject)

    def __getattribute__(self, name: str) -> Any:
        return subject_of(self).recorder.attribute(self, name)


def _forwarded(name: str) -> Any:
    def method(self: Proxy, /, *args: object, **kwargs: object) -> object:
        return subject_of(self).recorder.special(self, name, args, kwargs)

    return method


_SLOT: Any = vars(Proxy)["subject"]
subject_of = _SLOT.__get__
for _name in _SPECIAL:
    setattr(Proxy, _name, _forwarded(_name))


def node_of(value: object) -> Node | None:
    """A tensor's."""
    return subject_of(value).node if type(value) is Proxy else None


def real(value: Any) -> Any:
    """The true value on this call. Whoever acts on it must see to the checks."""
    kind = type(value)
    if kind is Proxy:
        return subject_of(value).value
    if kind is Number:
        return example_of(value)
    if kind is slice:
        return slice(real(value.start), real(value.stop), real(value.step))
    if kind in (tuple, list, Shape):
        return (torch.Size if kind is Shape else kind)(map(real, value))
    return {key: real(item) for key, item in value.items()} if kind is dict else value
