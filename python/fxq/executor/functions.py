"""Runs a Python function's own code, with proxies for its globals, its closure and its defaults."""

import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from fxq.executor.containers import copy_of
from fxq.executor.objects import Objects
from fxq.executor.proxies import Proxy, subject_of
from fxq.executor.trace import ABSENT

# These do their work with no call that a proxy could see.
_UNSEEN = {
    code
    for name, code in dis.opmap.items()
    if name in ("STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_BUILD_CLASS") or name.startswith("MATCH_")
}
_REBINDING = ("STORE_DEREF", "DELETE_DEREF")


def _nested(code: types.CodeType) -> list[types.CodeType]:
    inner = (c for value in code.co_consts if type(value) is types.CodeType for c in _nested(value))
    return [code, *inner]


@functools.lru_cache(4096)
def _is_transparent(code: types.CodeType) -> bool:
    """Whether proxies see all that it does to the world outside it."""
    for each in _nested(code):
        used = set(each.co_code[::2])
        if used & _UNSEEN:
            return False
        if code.co_freevars and any(dis.opmap[name] in used for name in _REBINDING):
            steps = dis.get_instructions(each)
            if any(s.opname in _REBINDING and s.argval in code.co_freevars for s in steps):
                return False
    return True


class _Globals(dict[str, Any]):
    """Python asks a subclass of dict for each name that it does not hold."""

    def __init__(self, objects: Objects, tables: list[Proxy]) -> None:
        super().__init__(__builtins__={"__import__": self._imported})
        self.objects, self.tables = objects, tables

    def __missing__(self, name: str) -> Any:
        for table in self.tables:
            if (found := self.objects.entry(table, name)) is not ABSENT:
                return found
        raise NameError(name)

    def _imported(self, name: str, _: object, __: object, parts: Any, level: int) -> Any:
        package = self["__package__"].rsplit(".", level - 1)[0] if level else ""
        name = ".".join(filter(None, (package, name)))
        if name not in sys.modules:
            self.objects.trace.refuse(f"it imports {name}")
        return self.objects.fixture(sys.modules[name if parts else name.partition(".")[0]])


def recorded_frame() -> types.FrameType:
    """That of the recorded code that is running."""
    frame: Any = sys._getframe()
    while type(frame.f_globals) is not _Globals:
        frame = frame.f_back
    return frame


def is_plain_operator() -> bool:
    """Whether that code is at an operator such as `+`, and not `+=`."""
    frame = recorded_frame()
    step = next(s for s in dis.get_instructions(frame.f_code) if s.offset == frame.f_lasti)
    return step.opname == "BINARY_OP" and not step.argrepr.endswith("=")


@functools.lru_cache(4096)
def compares_objects(code: types.CodeType) -> bool:
    """Whether it asks if one variable `is` another."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in pairs)


def twin_of(objects: Objects, function: Proxy) -> Callable[..., Any]:
    subject = subject_of(function)
    if "twin" not in subject.known:
        code, names, builtins, defaults, keywords, cells = (
            objects.field(subject.read, f"__{name}__")
            for name in ("code", "globals", "builtins", "defaults", "kwdefaults", "closure")
        )
        if not _is_transparent(code):
            objects.trace.refuse(f"{code.co_qualname} sets an outer variable, or matches patterns")
        contents = (objects.field(subject_of(cell).read, "cell_contents") for cell in cells or ())
        closure = tuple(types.CellType(*[] if c is ABSENT else [c]) for c in contents)
        twin = types.FunctionType(
            code, _Globals(objects, [names, builtins]), None, defaults, closure
        )
        twin.__kwdefaults__ = None if keywords is None else copy_of(objects, keywords)
        subject.known["twin"] = twin
    return subject.known["twin"]
