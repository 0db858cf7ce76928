"""What proxies and interceptors ask of the tracer: to break the graph, to pause, and to guard."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NoReturn

from torch import fx, nn

from fxq._torch import Args, Function
from fxq.capture.tracing.context import Context
from fxq.capture.tracing.graph_break import GraphBreak
from fxq.ir.metadata import Scope
from fxq.tracking.randomness import current_draws


class BaseTracer(fx.Tracer):
    def __init__(self, context: Context, module: nn.Module) -> None:
        super().__init__()
        self.context, self.current_scope = context, context.index.scope_of(module)
        self._guards: list[tuple[fx.Node, Function, Args]] = []
        self._graph_break: GraphBreak | None = None
        self._paused, self._thread = False, threading.get_ident()

    def break_graph(self, reason: str) -> NoReturn:
        self._raise(GraphBreak.here(reason))

    def _raise(self, graph_break: GraphBreak) -> NoReturn:
        # Remembered, because a bare `except:` in the model can swallow even a BaseException.
        self._graph_break = self._graph_break or graph_break
        raise graph_break

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        draws = current_draws()
        before = draws.by_python
        try:
            yield
            if self._graph_break:
                raise self._graph_break
            if draws.by_python > before:
                raise GraphBreak("draws from Python's or NumPy's random numbers")
        finally:
            draws.by_python = before  # or the parent would be blamed too

    def is_paused(self) -> bool:
        return self._paused or threading.get_ident() != self._thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.current_scope = self.current_scope, scope
        try:
            yield
        finally:
            self.current_scope = outer

    def guard(self, node: fx.Node, guard: Function, *args: object) -> None:
        if (node, guard, args) not in self._guards:
            self._guards.append((node, guard, args))
