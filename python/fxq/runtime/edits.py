"""Finds what has been done to a graph's modules since the trace, and how far its ranges still hold.

Ranges were calibrated on the model as it was. So after an edit that changes values, in the order of
the model's calls, layers must do without them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxq._torch import (
    GLOBAL_HOOKS,
    Function,
    address_of,
    hooks_of,
    pre_hooks_of,
    tree_leaves,
    version_of,
)
from fxq.ir.outline import Outline
from fxq.ops import native
from fxq.paths import join
from fxq.runtime.guards import ModuleGuard, is_the_users


class Edits(NamedTuple):
    called: frozenset[str] = frozenset()  # the paths that have hooks or wrappers, so must be called
    change: tuple[str, str] | None = None  # a path, and what makes the trace untrue there


def edits_of(guards: list[ModuleGuard]) -> Edits:
    """The first guard is of the module that is being called, so its hooks have run."""
    called = {guard.path for guard in guards[1:] if guard.is_hooked()}
    for guard in guards:
        for _, words in guard.changes():
            return Edits(change=(guard.path, words))
        called.update(join(guard.path, name) for name, _ in guard.replaced())
    return Edits(frozenset(called))


class Trust:
    """The index of the first call in a graph's outline for which its ranges may not hold."""

    until: float = math.inf


def _marks(value: object) -> list[tuple[int, object]]:
    """An inference tensor counts no writes."""
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return [(id(t), repr(t.sum().item()) if t.is_inference() else version_of(t)) for t in tensors]


class WatchedHook:
    """A hook of the user's. Most only look, and leave the ranges true."""

    def __init__(self, hook: Function, position: int, trust: Trust) -> None:
        self.func, self.position, self.trust, self.alters = hook, position, trust, False

    def __call__(self, module: object, *passed: object) -> object:
        if self.alters or torch.compiler.is_compiling():
            return self.func(module, *passed)
        before, result = _marks(passed), self.func(module, *passed)
        if _marks(passed) != before or any(mark not in before for mark in _marks(result)):
            self.alters, self.trust.until = True, min(self.trust.until, self.position)
        return result


def _first_doubt(guard: ModuleGuard, outline: Outline, trust: Trust) -> float:
    """Where this module's edits begin to count. It puts its hooks under watch."""
    reads, module = guard.reads or {}, guard.module
    found: list[float] = [
        reads[name] if name in reads else outline.span(guard.path).start
        for name, _ in guard.changes()
    ]
    for name, _ in guard.replaced():
        if not guard.is_checkpointed(name):
            found.append(outline.span(join(guard.path, name)).start)
    if guard.path and guard.is_hooked():
        span = outline.span(guard.path)
        found += [span.start] if "forward" in vars(module) and is_the_users(module.forward) else []
        for hooks, position in ((pre_hooks_of(module), span.start), (hooks_of(module), span.stop)):
            new = {
                k: h for k, h in hooks.items() if not isinstance(h, WatchedHook) and is_the_users(h)
            }
            hooks.update({key: WatchedHook(hook, position, trust) for key, hook in new.items()})
            for hook in (hook for hook in hooks.values() if isinstance(hook, WatchedHook)):
                hook.trust = trust
                found += [position] if hook.alters else []
    return min(found, default=math.inf)


class Watch:
    """Gives `edits_of` some guards, at almost no cost while nothing changes.

    With an outline, it also keeps `trust` up to date.
    """

    def __init__(self, guards: list[ModuleGuard], outline: Outline | None) -> None:
        self._guards, self._outline, self.trust = guards, outline, Trust()
        self.known: tuple[native.Contents, native.TensorWatch, Edits] | None = (
            None  # swapped at once
        )

    def edits(self) -> Edits:
        known, guards = self.known, self._guards
        if known and known[0].is_unchanged() and known[1].is_unchanged():
            return known[2]
        edits = edits_of(guards)
        doubted = guards if edits != Edits() else []
        if (outline := self._outline) is not None:
            doubts = [_first_doubt(guard, outline, self.trust) for guard in doubted]
            self.trust.until = min(doubts, default=math.inf)
        found = {id(each): each for guard in guards for each in guard.containers()}.values()
        containers = [*GLOBAL_HOOKS, *found]
        arrays = (a for a in found if isinstance(a, np.ndarray) and a.dtype.kind in "biuf")
        tensors = [
            torch.from_numpy(a) for a in arrays if a.flags.c_contiguous and a.flags.writeable
        ]
        tensors += (tensor for guard in guards for tensor in guard.baked_tensors())
        baked = list(map(address_of, tensors))
        self.known = native.Contents(containers), native.TensorWatch(baked), edits
        return edits
