"""Guards that detect a change to a traced module, such as a new hook or weight.

Python code can change those modules later: set an attribute, add a hook, or replace a child or a
weight. The graph would not notice, so it checks first.
"""

import inspect
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq._torch import (
    CHECKPOINTED,
    GLOBAL_HOOKS,
    HOOKS,
    MEMBERS,
    RNN_CACHES,
    BatchNorm,
    Function,
    buffers_of,
    children_of,
    parameters_of,
    without_modes,
)
from fxq.nn.quantized.tensor_subclass import WeightSubclass
from fxq.paths import PRIVATE, join
from fxq.runtime.classes import MISSING_FORWARD
from fxq.stored import Stored

_PLAIN = (type(None), bool, int, float, str)
_BOOKKEEPING = frozenset(vars(nn.Module()))
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_DEPTH = 3  # how far into an attribute, such as a config, to look
PYTHON_FORWARD = "_fxq_python_forward"  # on a class whose `forward` is ours
_ABSENT, _COMPUTED = object(), object()


def python_forward(module: nn.Module) -> Function:
    return getattr(type(module), PYTHON_FORWARD, type(module).forward)


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


def _is_setting(module: nn.Module, name: str) -> bool:
    # Graphs that train a norm read its momentum as they run.
    is_live = name == "momentum" and isinstance(module, BatchNorm)
    is_ours = name.startswith((PRIVATE, "__")) or name in (
        "forward",
        "train",
        "stats_frozen",
        *RNN_CACHES,
    )
    return not (is_live or is_ours or name in _BOOKKEEPING)


def settings_of(module: nn.Module) -> dict[str, object]:
    """The plain attributes that a forward may read."""
    return {k: v for k, v in vars(module).items() if is_plain(v) and _is_setting(module, k)}


def _parts_of(value: object) -> Any:
    """The dict or the sequence that holds what is in a value, if there is one."""
    if isinstance(value, dict | list | tuple):
        return value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    is_opaque = isinstance(value, Tensor | nn.Module | type) or inspect.isroutine(value)
    parts = None if is_opaque or inspect.ismodule(value) else getattr(value, "__dict__", None)
    return parts if type(parts) is dict else None


def _name_of(function: Any) -> str:
    """That of its code, which `functools.wraps` does not disguise."""
    code = getattr(function, "__code__", None)
    return code.co_qualname if code else getattr(function, "__qualname__", "")


def _function_digest(function: Any, depth: int) -> object:
    """A name is enough for what pickle can store, whose code differs between Pythons."""
    if "<" not in (name := _name_of(function)) or not inspect.isfunction(function):
        return [name, str(getattr(function, "__module__", ""))]
    code, cells = function.__code__, inspect.getclosurevars(function).nonlocals
    taken = (*filter(is_plain, code.co_consts), function.__defaults__, *cells.values())
    return [
        name,
        code.co_code,
        code.co_names,
        [_digest(item, depth - 1) for item in taken if depth > 0],
    ]


def _digest(value: Any, depth: int = _DEPTH) -> object:
    """Plain data that changes when what a trace could have taken from `value` does."""
    if is_plain(value):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        # A graph reads a module's own tensor by name, and holds on to any other.
        is_held = depth < _DEPTH and type(value) is Tensor and value.layout == torch.strided
        return [
            "tensor",
            () if value.is_nested else tuple(value.shape),
            is_held and _checksum([value]),
        ]
    if (parts := _parts_of(value)) is not None and depth > 0:
        items = parts.items() if isinstance(parts, dict) else enumerate(parts)
        return {str(key): _digest(item, depth - 1) for key, item in items}
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if is_plain(item))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return [value.shape, zlib.crc32(value.tobytes())]
    if hasattr(value, "__qualname__"):
        return _function_digest(value, depth)
    return [repr(value) if isinstance(value, torch.dtype | torch.device) else type(value).__name__]


def _containers_in(value: object, depth: int = _DEPTH) -> Iterator[object]:
    yield from [value] if isinstance(value, set | np.ndarray) else []
    if depth and (parts := _parts_of(value)) is not None:
        yield from [] if isinstance(parts, tuple) else [parts]
        for item in parts.values() if isinstance(parts, dict) else parts:
            yield from _containers_in(item, depth - 1)


def _own(module: nn.Module, name: str) -> object:
    """An attribute that the module itself holds, and not its class."""
    for table in (vars(module), parameters_of(module), buffers_of(module)):
        if name in table:
            return table[name]
    if name in children_of(module).get("parametrizations", ()):
        return _COMPUTED  # reading it would run code, which may train a spectral norm
    return getattr(module, name) if name in getattr(type(module), "COMPUTED", ()) else _ABSENT


def _defaults(module: nn.Module) -> frozenset[str]:
    """The plain attributes that it has from its class, and could get values of its own for."""
    classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    names = (name for cls in classes for name, value in vars(cls).items() if is_plain(value))
    return frozenset(name for name in names if name not in vars(module) and name[0] != "_")


def _items(module: nn.Module) -> list[str]:
    return [name for name in children_of(module) if name != PRIVATE]


def force_a_call(*_: object) -> None:
    """A hook that does nothing, but makes a graph call its module as the user's own hooks do."""


def is_the_users(function: object) -> bool:
    function = getattr(function, "func", function)
    return function is force_a_call or not str(getattr(function, "__module__", "")).startswith(
        "fxq."
    )


@without_modes()
def _checksum(tensors: Iterable[Tensor]) -> int:
    """Of the values in bfloat16, which casting the model to most other types leaves as they are."""
    total = 0
    for tensor in (t for t in tensors if t.numel() and not t.is_meta):
        bits = tensor.detach().to("cpu", torch.bfloat16).contiguous().view(torch.int16)
        total = zlib.crc32(bits.numpy().data, total)
    return total


@dataclass
class ModuleGuard(Stored):
    """Guards one of the user's modules."""

    path: str  # from the module that has the graph
    module: nn.Module
    is_bypassed: bool  # Python would call it, and the graph does not
    is_live: bool = False  # the graph calls it as it is
    children: dict[str, nn.Module] = field(default_factory=dict)  # those that have guards
    reads: dict[str, int] | None = None  # by the trace, and when; None for all plain attributes
    baked: tuple[str, ...] = ()  # the tensors whose values have gone into a module of ours
    checksums: tuple[int, ...] = ()
    originals: tuple[Tensor, ...] = ()  # those tensors, which torch.export swaps for fakes
    forward: str = ""  # the name of its class's

    def __post_init__(self) -> None:
        is_listed = isinstance(self.module, _CONTAINERS) or "children" in (self.reads or ())
        self.items = _items(self.module) if is_listed else None
        self.tensors: dict[str, object] = {}
        self.forward = _name_of(python_forward(self.module))
        self._take_settings()

    def _take_settings(self) -> None:
        module = self.module
        if self.reads is None:
            self.settings, self.defaults = settings_of(module), _defaults(module)
            return
        names = (name for name in sorted(self.reads) if _is_setting(module, name))
        values = {name: _own(module, name) for name in names if name not in children_of(module)}
        self.settings = {k: _digest(v) for k, v in values.items() if v is not _ABSENT}
        self.defaults = frozenset(values.keys() - self.settings.keys())

    def settle(self, is_live: bool, still_read: Collection[str] | None) -> None:
        """Takes in what a pass has done, which may have replaced its call or its weights.

        `still_read` has the paths that the graph reads as it runs, unless it is one for training.
        """
        if self.is_live:
            self._take_settings()
        self.is_live = is_live
        absent = {name: None for name, value in parameters_of(self.module).items() if value is None}
        subclasses = {k: v for k, v in vars(self.module).items() if isinstance(v, WeightSubclass)}
        self.tensors |= absent | subclasses
        if still_read is None or self.reads is None:
            return
        if "training" in self.reads:
            self.settings.setdefault("training", self.module.training)
        unread = (name for name in sorted(self.reads) if join(self.path, name) not in still_read)
        stored = (name for name in unread if name != "num_batches_tracked" and not is_live)
        self.baked = tuple(
            n for n in stored if type(_own(self.module, n)) in (Tensor, nn.Parameter)
        )
        self.accept_tensors()

    def baked_tensors(self) -> list[Tensor]:
        if torch.compiler.is_exporting():
            return list(self.originals)
        found = (_own(self.module, name) for name in self.baked)
        return [t for t in found if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided]  # type: ignore[attr-defined,misc]

    def accept_tensors(self) -> None:
        self.originals = tuple(tensors := self.baked_tensors())
        self.checksums = (_checksum(tensors), _checksum(t.detach().half() for t in tensors))

    def containers(self) -> list[object]:
        """What to watch. While these hold the same objects, only baked tensors can differ."""
        if self.is_live:
            return []
        state = vars(self.module)
        inner = (found for name in self.settings for found in _containers_in(state.get(name)))
        return [
            self.module,
            type(self.module),
            state,
            *(state[name] for name in (*MEMBERS, *HOOKS)),
            *inner,
        ]

    def is_hooked(self) -> bool:
        """Whether the user has code that must run when the module is called."""
        state = vars(self.module)
        hooks = [hook for name in HOOKS for hook in state[name].values()]
        hooks += [state["forward"]] if "forward" in state else []
        hooks += (hook for table in GLOBAL_HOOKS for hook in table.values())
        return self.is_bypassed and not self.is_live and any(map(is_the_users, hooks))

    def replaced(self) -> Iterator[tuple[str, bool]]:
        """Each child that has been replaced, and whether by a wrapper around it."""
        for name, child in self.children.items():
            if (now := children_of(self.module).get(name)) is not child:
                yield name, now is not None and child in now.modules()

    def is_checkpointed(self, name: str) -> bool:
        """Whether a child is now inside `checkpoint_wrapper`, which changes no value."""
        return (
            getattr(children_of(self.module).get(name), CHECKPOINTED, None) is self.children[name]
        )

    def has_new_values(self) -> bool:
        return bool(self.baked) and _checksum(self.baked_tensors()) not in self.checksums

    def changes(self) -> Iterator[tuple[str, str]]:
        """What has changed that the trace took as fixed: each name, and words for it."""
        if self.is_live:
            return
        module = self.module
        with without_modes():
            now = {name: _own(module, name) for name in self.settings}
            new = [
                k for k, v in now.items() if v is not _COMPUTED and _digest(v) != self.settings[k]
            ]
        new += sorted(n for n in self.defaults if n in vars(module) or n in children_of(module))
        new += (name for name, is_wrapped in self.replaced() if not is_wrapped)
        new += (k for k, tensor in self.tensors.items() if getattr(module, k, None) is not tensor)
        yield from (
            (k, "is in another mode" if k == "training" else f"has a new {k!r}") for k in new
        )
        if self.forward and _name_of(python_forward(module)) not in (self.forward, MISSING_FORWARD):
            yield "", "has a new class or forward"
        if self.items is not None and self.items != _items(module):
            yield "", "has other items"
        if self.has_new_values():
            yield "", f"has new values in {' or '.join(map(repr, self.baked))}"


def _on_the_way(host: nn.Module, wanted: Collection[nn.Module]) -> Iterator[str]:
    for path, module in host.named_modules(remove_duplicate=False):
        if module in wanted and PRIVATE not in (parts := path.split(".")):
            yield from (".".join(parts[:depth]) for depth in range(len(parts) + 1))


def guards_of(
    host: nn.Module,
    inlined: Collection[nn.Module],
    reads: Mapping[nn.Module, dict[str, int]] | None,
) -> list[ModuleGuard]:
    """Makes the guards of a graph that replaces `host`'s forward and its calls of `inlined`."""
    found: dict[str, ModuleGuard] = {}
    read = {
        module: {n: at for n, at in names.items() if n == "training" or _is_setting(module, n)}
        for module, names in (reads or {}).items()
    }
    consulted = (m for m, names in read.items() if any(_own(m, n) is not _ABSENT for n in names))
    for path in dict.fromkeys(["", *_on_the_way(host, {*inlined, *consulted})]):
        module = host.get_submodule(path)
        names = None if reads is None else read.get(module, {})
        found[path] = ModuleGuard(path, module, module in inlined, reads=names)
        if path:
            parent, _, name = path.rpartition(".")
            found[parent].children[name] = module
    return list(found.values())
