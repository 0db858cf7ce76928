"""Gives the runs that fxq makes of a model random numbers of their own.

The process's generators are never read or rewound, since other threads draw from them too.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq._torch import Args, DispatchMode, Function, schema_of, tree_leaves
from fxq.locks import cached_property
from fxq.tracking.watching import intercepted

_thread = threading.local()
_FUNCTIONS = [
    *((random, name) for name in random.__all__ if hasattr(random.Random, name)),
    *((np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)),
]
_SHARED = {id(getattr(home, name)): (home, name) for home, name in _FUNCTIONS}


def _argument_names(op: object) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments]


def _taking_a_generator(op: Any) -> Any:
    """The overload that is `op` with a generator, if there is one."""
    wanted = {*_argument_names(op), "generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in (op, *overloads) if set(_argument_names(each)) == wanted), None)


class Draws(DispatchMode):
    """One run's generators. Each run gets the same numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.by_torch = self.by_python = 0  # how many calls have drawn
        self._states: dict[torch.device, Tensor] = {}

    @cached_property
    def generators(self) -> dict[object, Any]:
        own = torch.Generator().manual_seed(0)
        return {torch: own, random: random.Random(0), np.random: np.random.RandomState(0)}

    def _on_accelerator(self, device: torch.device, op: Function) -> object:
        """Fused kernels there take no generator, so the device's is lent for the one op."""
        backend: Any = torch.get_device_module(device)
        theirs = backend.get_rng_state(device)
        ours = self._states.get(device, torch.Generator(device).manual_seed(0).get_state())
        backend.set_rng_state(ours, device)
        try:
            return op()
        finally:
            self._states[device] = backend.get_rng_state(device)
            self.by_torch += not torch.equal(self._states[device], ours)
            backend.set_rng_state(theirs, device)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Args = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, torch.Generator) for leaf in leaves):
            return func(*args, **kwargs)
        devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
            return self._on_accelerator(device, partial(func, *args, **kwargs))
        if device.type != "cpu" or (seeded := _taking_a_generator(func)) is None:
            return func(*args, **kwargs)
        self.by_torch += 1
        named = dict(zip(_argument_names(func), args, strict=False))
        return seeded(**{**named, **kwargs, "generator": self.generators[torch]})


def current_draws() -> Draws:
    return _thread.draws


def _draw(home: object, name: str, _: Function, /, *args: object, **kwargs: object) -> object:
    current_draws().by_python += 1
    return getattr(current_draws().generators[home], name)(*args, **kwargs)


def _places(modules: Iterable[nn.Module]) -> Iterator[tuple[object, str, tuple[object, str]]]:
    """Where Python's and NumPy's functions are, which includes `from random import` in a model."""
    yield from ((home, name, (home, name)) for home, name in _FUNCTIONS)
    names = {cls.__module__ for kind in set(map(type, modules)) for cls in kind.__mro__}
    for home in filter(None, (sys.modules.get(n) for n in names if not n.startswith("torch."))):
        found = list(vars(home).items())
        yield from ((home, name, _SHARED[id(f)]) for name, f in found if id(f) in _SHARED)


@contextlib.contextmanager
def private_draws(modules: Iterable[nn.Module] = ()) -> Iterator[Draws]:
    """This thread draws from fresh generators while it lasts."""
    outer = getattr(_thread, "draws", None)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _thread, "draws", outer)
        _thread.draws = draws = stack.enter_context(Draws())
        for owner, name, source in () if outer else _places(modules):
            stack.enter_context(intercepted(owner, name, partial(_draw, *source)))
        yield draws
