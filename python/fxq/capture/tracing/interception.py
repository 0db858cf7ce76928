"""Lets the tracer see what never touches a proxy's own methods."""

import builtins
import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import is_tensor_method_or_property
from torch.utils import checkpoint as checkpointing

from fxq._torch import (
    CHECKPOINT_STEPS,
    GRAD_SWITCH,
    Args,
    Function,
    Kwargs,
    traceable_assert,
)
from fxq.capture.tracing.base import BaseTracer
from fxq.capture.tracing.proxy import STATE_QUERIES, Unknown, ValueProxy
from fxq.ir.input_guards import expect_type
from fxq.tracking.function_mode import FunctionMode
from fxq.tracking.watching import intercepted, patched


class _RecordEverything(FunctionMode):
    """Records calls that involve no proxy, or `torch.randn(4)` would become a constant."""

    sees_attention = False

    def __init__(self, tracer: BaseTracer) -> None:
        super().__init__()
        self.tracer = tracer

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        first = args[0] if args else None
        name = getattr(func, "__name__", "")
        attribute = getattr(func, "__self__", func).__name__ if name == "__get__" else None
        is_query = (attribute or name) in STATE_QUERIES and isinstance(first, Tensor)
        is_plain = func in (torch.device, traceable_assert) and not isinstance(
            first, fx.Proxy | Tensor
        )
        if self.tracer.is_paused() or is_query or is_plain:
            return func(*args, **kwargs)
        if name in (GRAD_SWITCH, "__set__"):
            self.tracer.break_graph("changes the grad mode")
        if name in ("__bool__", "__int__", "__float__", "__index__", "__iter__", "__array__"):
            self.tracer.break_graph("reads a tensor's values in Python")
        if attribute:
            return self.tracer.create_proxy("call_function", getattr, (args[0], attribute), {})
        if is_tensor_method_or_property(func):
            return self.tracer.create_proxy("call_method", name, args, kwargs)
        return self.tracer.create_proxy("call_function", func, args, kwargs)


def traced_len(value: Any) -> object:
    if isinstance(value, ValueProxy) and not value.has_fixed_length():
        return value.tracer.create_proxy("call_function", builtins.len, (value,), {})
    return builtins.len(value)


def _traced_isinstance(value: object, types: Any) -> bool:
    if isinstance(value, ValueProxy) and types is not fx.Proxy:
        if isinstance(value._example, Unknown):
            value.tracer.break_graph("asks for the type of an input")
        if value._label and isinstance(value._example, int | float):
            value.tracer.guard(value.node, expect_type, type(value._example).__name__, value._label)
        value = value._example
    return isinstance(value, types)


def _packing_sizes(original: Function, *args: object, **kwargs: object) -> object:
    # torch's parser takes zeros((n, 3)) with a proxy for n, but not zeros(n, 3).
    packs = len(args) > 1 and isinstance(args[0], ValueProxy)
    return original(args, **kwargs) if packs else original(*args, **kwargs)


@contextlib.contextmanager
def intercepting(
    tracer: BaseTracer, train_mode: contextlib.AbstractContextManager[None]
) -> Iterator[None]:
    def breaking(reason: str) -> Function:
        def handler(original: Function, /, *args: object, **kwargs: object) -> object:
            return original(*args, **kwargs) if tracer.is_paused() else tracer.break_graph(reason)

        return handler

    with contextlib.ExitStack() as stack:
        for block in (torch.autocast, torch.inference_mode):
            stack.enter_context(intercepted(block, "__enter__", breaking(f"uses {block.__name__}")))
        apply = inspect.getattr_static(torch.autograd.Function, "apply")
        custom = breaking("calls a custom autograd function")
        method = classmethod(lambda cls, *a, **k: custom(apply.__get__(None, cls), *a, **k))
        stack.enter_context(patched(torch.autograd.Function, "apply", method))
        for factory in ("zeros", "ones", "empty", "rand", "randn"):
            stack.enter_context(intercepted(torch, factory, _packing_sizes))
        stack.enter_context(patched(torch, "is_tensor", lambda x: _traced_isinstance(x, Tensor)))
        # Builtins cannot be overridden by a proxy, so they are shadowed where the forwards live.
        names = {cls.__module__ for module in tracer.root.modules() for cls in type(module).__mro__}
        for home in filter(None, map(sys.modules.get, names - {"builtins", nn.Module.__module__})):
            for name, shadow in (("len", traced_len), ("isinstance", _traced_isinstance)):
                if name not in vars(home) and not home.__name__.startswith(("fxq.", "torch.fx.")):
                    stack.enter_context(patched(home, name, shadow))
        if tracer.context.live_modes:
            stack.enter_context(train_mode)
            # Callers hold `checkpoint` by name, so this catches the first thing that it calls.
            for name in CHECKPOINT_STEPS:
                stack.enter_context(intercepted(checkpointing, name, breaking("uses checkpoint")))
        stack.enter_context(_RecordEverything(tracer))
        yield
