"""Guards that detect a change to a traced module, such as a new hook or weight.

Python code can change those modules later: set an attribute, add a hook, or replace a child or a
weight. The graph would not notice, so it checks first.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fxq._torch import (
    HOOKS,
    MEMBERS,
    BatchNorm,
    children_of,
    hooks_of,
    parameters_of,
    pre_hooks_of,
)
from fxq.nn.quantized.tensor_subclass import WeightSubclass
from fxq.stored import Stored

_PLAIN = (type(None), bool, int, float, str)
_BOOKKEEPING = frozenset(vars(nn.Module()))
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


def settings_of(module: nn.Module) -> dict[str, object]:
    """The plain attributes that a forward may read."""
    # Graphs that train a norm read its momentum as they run.
    live = ("momentum",) if isinstance(module, BatchNorm) else ()
    return {
        name: value
        for name, value in vars(module).items()
        if is_plain(value) and not (name in _BOOKKEEPING or name in live or name.startswith("_fxq"))
    }


def _defaults(module: nn.Module) -> frozenset[str]:
    """The plain attributes that it has from its class, and could get values of its own for."""
    classes = [cls for cls in type(module).__mro__ if cls not in nn.Module.__mro__]
    names = (name for cls in classes for name, value in vars(cls).items() if is_plain(value))
    return frozenset(name for name in names if name not in vars(module) and name[0] != "_")


def _items(module: nn.Module) -> list[str] | None:
    is_container = isinstance(module, _CONTAINERS)
    return [name for name in children_of(module) if name != "_fxq"] if is_container else None


def _is_the_users(hook: object) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("fxq.")


@dataclass
class ModuleGuard(Stored):
    """Guards one of the user's modules."""

    path: str  # from the module that has the graph
    module: nn.Module
    is_bypassed: bool  # Python would call it, and the graph does not
    is_live: bool = False  # the graph calls it as it is
    children: dict[str, nn.Module] = field(default_factory=dict)  # those that have guards

    def __post_init__(self) -> None:
        self.items, self.defaults = _items(self.module), _defaults(self.module)
        self.settings = settings_of(self.module)
        self.tensors: dict[str, object] = {}

    def settle(self, is_live: bool) -> None:
        """Takes in what a pass has done, which may have replaced its call or its weights."""
        if self.is_live:
            self.settings = settings_of(self.module)
        self.is_live = is_live
        absent = {name: None for name, value in parameters_of(self.module).items() if value is None}
        subclasses = {k: v for k, v in vars(self.module).items() if isinstance(v, WeightSubclass)}
        self.tensors |= absent | subclasses

    def _has_its_settings(self, state: dict[str, object]) -> bool:
        try:
            return state.items() >= self.settings.items() and self.defaults.isdisjoint(state)
        except (RuntimeError, ValueError):  # one has become an array
            return False

    def _changed_setting(self, state: dict[str, object]) -> str:
        now = {name: value for name, value in state.items() if is_plain(value)}
        changed = (k for k, value in self.settings.items() if now.get(k, now) != value)
        return next(changed, None) or min(self.defaults.intersection(state), default="")

    def containers(self) -> list[dict[Any, object]]:
        """The dicts to watch. While they hold the same objects, `failure` stays the same."""
        state = vars(self.module)
        return [] if self.is_live else [state, *(state[name] for name in (*MEMBERS, *HOOKS))]

    def failure(self) -> str | None:
        """What has changed."""
        module, state = self.module, vars(self.module)
        if self.is_live:
            return None
        if self.is_bypassed and (hooks_of(module) or pre_hooks_of(module)):
            hooks = (*hooks_of(module).values(), *pre_hooks_of(module).values())
            if any(map(_is_the_users, hooks)):
                return "has a new hook"
        if self.is_bypassed and "forward" in state and not isinstance(state["forward"], nn.Module):
            return "has a new forward"
        if not self._has_its_settings(state):
            return f"has a new {self._changed_setting(state)!r}"
        for name, tensor in self.tensors.items():
            if getattr(module, name, None) is not tensor:
                return f"has a new {name!r}"
        for name, child in self.children.items():
            if children_of(module).get(name) is not child:
                return f"has a new {name!r}"
        return None if self.items is None or self.items == _items(module) else "has other items"


def _on_the_way(host: nn.Module, wanted: Collection[nn.Module]) -> Iterator[str]:
    for path, module in host.named_modules(remove_duplicate=False):
        if module in wanted and "_fxq" not in (parts := path.split(".")):
            yield from (".".join(parts[:depth]) for depth in range(len(parts) + 1))


def guards_of(host: nn.Module, inlined: Collection[nn.Module]) -> list[ModuleGuard]:
    """Makes the guards of a graph that replaces `host`'s forward and its calls of `inlined`."""
    found: dict[str, ModuleGuard] = {}
    for path in dict.fromkeys(["", *_on_the_way(host, inlined)]):
        module = host.get_submodule(path)
        found[path] = ModuleGuard(path, module, module in inlined)
        if path:
            parent, _, name = path.rpartition(".")
            found[parent].children[name] = module
    return list(found.values())
