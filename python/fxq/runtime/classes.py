"""Pickles a user's class by its name, so that a graph still runs where that code is missing."""

import contextlib
import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from torch import nn

from fxq.errors import InputError

_LOCAL = "<locals>"
MISSING_FORWARD = "_stand_in.<locals>.forward"  # the name of that of a class that was not found


def _lookup(module: str, qualname: str) -> object:
    with contextlib.suppress(ImportError, AttributeError):
        return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    return None


@functools.cache
def _stand_in(module: str, qualname: str, base: type) -> type:
    def forward(*args: object, **kwargs: object) -> NoReturn:
        raise InputError(
            f"This call needs the code of {module}.{qualname}, which was not found when the model "
            "was unpickled. Without that, it runs only as it was traced."
        )

    members = {
        "__module__": module,
        "__qualname__": qualname,
        "forward": forward,
        "_is_stand_in": True,
    }
    return type(qualname.rpartition(".")[2], (base,), members)


def find_class(module: str, qualname: str, base: type) -> "ByName":
    """Pickles name this function, so it cannot move."""
    found = None if _LOCAL in qualname else _lookup(module, qualname)
    return ByName(found if isinstance(found, type) else _stand_in(module, qualname, base))


@dataclass(frozen=True)
class ByName:
    cls: Any

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        base = next(cls for cls in self.cls.__mro__ if cls.__module__.startswith("torch.nn."))
        module, name = self.cls.__module__, self.cls.__qualname__
        found = functools.reduce(
            lambda at, k: getattr(at, k, None), name.split("."), sys.modules.get(module)
        )
        is_named = found is self.cls or _LOCAL in name or "_is_stand_in" in vars(self.cls)
        return find_class, (module, name if is_named else f"{_LOCAL}.{name}", base)


def restore_module(name: ByName) -> nn.Module:
    """Makes an empty module for pickle to fill. Pickles name this function, so it cannot move."""
    return object.__new__(name.cls)


def _reduce(module: nn.Module, protocol: object) -> tuple[object, ...]:
    return restore_module, (ByName(type(module)),), module.__getstate__()


def pickle_by_name(module: nn.Module) -> None:
    cls = type(module)
    is_plain = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    if is_plain and not cls.__module__.startswith(("torch.", "fxq.")):
        vars(module)["__reduce_ex__"] = functools.partial(_reduce, module)
