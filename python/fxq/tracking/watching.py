"""Watches a real run: which modules are called, and which aten ops they run."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxq._torch import (
    CALL,
    Args,
    DispatchMode,
    Function,
    Kwargs,
    pre_hooks_of,
    schema_of,
    storage_of,
    tree_leaves,
)
from fxq.locks import Lock
from fxq.tracking.calls import Call


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute of a class or module, which may so far have only inherited it."""
    missing = object()
    original = vars(owner).get(name, missing)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class _Interception:
    """One patch of a function, which all threads share, since they finish in any order."""

    def __init__(self, owner: object, name: str) -> None:
        original, self.users, self.thread = getattr(owner, name), 0, threading.local()
        self.original = original

        def replacement(*args: object, **kwargs: object) -> object:
            return getattr(self.thread, "function", original)(*args, **kwargs)

        self.patch = patched(owner, name, replacement)
        self.patch.__enter__()


_interceptions: dict[tuple[int, str], _Interception] = {}
_PATCHING = Lock()


@contextlib.contextmanager
def intercepted(owner: object, name: str, handler: Callable[..., object]) -> Iterator[None]:
    """Sends this thread's calls of a function to `handler(original, *args, **kwargs)`."""
    with _PATCHING.held():
        key = id(owner), name
        shared = _interceptions[key] = _interceptions.get(key) or _Interception(owner, name)
        shared.users += 1
    outer = getattr(shared.thread, "function", shared.original)
    try:
        shared.thread.function = partial(handler, outer)
        yield
    finally:
        shared.thread.function = outer
        with _PATCHING.held():
            shared.users -= 1
            if not shared.users:
                _interceptions.pop(key).patch.__exit__(None, None, None)


@contextlib.contextmanager
def call_stack(
    on_enter: Callable[[nn.Module, Call], None] | None = None,
) -> Iterator[list[nn.Module]]:
    """Keeps a list of the running modules, outermost first. It adds no hooks to them."""
    stack: list[nn.Module] = []

    def call(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        stack.append(module)
        handle = None
        if on_enter is not None and not isinstance(module, torch.jit.ScriptModule):
            handle = _before_forward(module, on_enter, Call(args, kwargs))
        try:
            return original(module, *args, **kwargs)
        finally:
            stack.pop()
            if handle is not None:
                handle.remove()

    with intercepted(nn.Module, CALL, call):
        yield stack


def _before_forward(
    module: nn.Module, action: Callable[[nn.Module, Call], None], call: Call
) -> Any:
    """Runs `action` on the arguments that `forward` will get, which the user's hooks may change."""
    if not pre_hooks_of(module):
        return action(module, call)

    def hook(module: nn.Module, args: tuple[object, ...], kwargs: Kwargs) -> None:
        handle.remove()
        action(module, Call(args, kwargs))

    handle = module.register_forward_pre_hook(hook, with_kwargs=True)
    return handle


def _matmul_macs(args: tuple[Any, ...], out: Tensor) -> int:
    return out.numel() * [a for a in args if isinstance(a, Tensor)][-2].size(-1)


def _conv_macs(args: tuple[Any, ...], out: Tensor) -> int:
    x, weight, transposed = args[0], args[1], args[6]
    return (x if transposed else out).numel() * math.prod(weight.shape[1:])


def _rnn_macs(args: tuple[Any, ...], out: object) -> int:
    return math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())


_COPIES = ("clone", "_to_copy", "_unsafe_view")
_MACS: dict[str, Callable[[tuple[Any, ...], Any], int]] = {
    "convolution": _conv_macs,
    "mm": _matmul_macs,
    "addmm": _matmul_macs,
    "mv": _matmul_macs,
    "addmv": _matmul_macs,
    "_grouped_mm": lambda args, out: out.numel() * args[0].size(-1),
    "mkldnn_rnn_layer": _rnn_macs,
}


def _macs(name: str, args: tuple[Any, ...], out: Any, is_weight: Callable[[Any], bool]) -> int:
    if name in ("bmm", "baddbmm"):  # which mostly multiply activations by activations
        has_weight = any(is_weight(a) or a.stride(0) == 0 for a in args[name != "bmm" :][:2])
        return _matmul_macs(args, out) if has_weight else 0
    return _MACS[name](args, out) if name in _MACS else 0


@dataclass(frozen=True)
class AtenCall:
    signature: str  # the op, its tensors' shapes, and its other arguments
    macs: int
    place: Any
    writes: frozenset[int]  # the storages that it changes


def _written(func: object, args: Args, kwargs: Any) -> frozenset[int]:
    # From the schema, since version counters miss the `_foreach` ops.
    schema = schema_of(func).arguments
    values = {**dict(zip((a.name for a in schema), args, strict=False)), **kwargs}
    written = [values.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    return frozenset(storage_of(t) for t in tree_leaves(written) if isinstance(t, Tensor))


class AtenLog(DispatchMode):
    """Lists the aten ops that run, each with what `place` returns at the time."""

    def __init__(self, place: Callable[[], Any] = lambda: None) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.place = place
        self._from_weights = WeakIdKeyDictionary()  # views and copies, as einsum makes them

    def _is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._from_weights

    def __torch_dispatch__(
        self, func: Any, types: object, args: Args = (), kwargs: Any = None
    ) -> object:
        out = func(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs or {}))
        shapes = [a.shape if isinstance(a, Tensor) and not a.is_nested else a for a in leaves]
        macs = _macs(func.overloadpacket.__name__, args, out, self._is_weight)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_copy = func.is_view or func.overloadpacket.__name__ in _COPIES
        if is_copy and isinstance(out, Tensor) and self._is_weight(tensors[0]):
            self._from_weights[out] = True
        writes = _written(func, args, kwargs or {})
        self.calls.append(AtenCall(f"{func}{shapes}", macs, self.place(), writes))
        return out
