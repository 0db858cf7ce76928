"""Keeps `train()` and `eval()` working in graphs that will be trained.

While such a graph is traced, `self.training` is a sentinel. Handing it to dropout is understood.
Any other use is a graph break, so the module keeps its Python forward and so its two modes. The
exception is a subclass of batch norm, which `norms.py` may split into the norm and the rest.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import fx, nn

from fxq._torch import Args, Function, Kwargs
from fxq.capture.tracing.base import BaseTracer
from fxq.capture.tracing.context import is_stock_leaf
from fxq.capture.tracing.norms import can_split
from fxq.capture.tracing.proxy import ValueProxy
from fxq.ir.metadata import meta_of, set_meta
from fxq.ir.ops import norm_path
from fxq.ops.vocabulary import batch_norm_of
from fxq.paths import fetch, join
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import scope_of
from fxq.tracking.calls import Call
from fxq.tracking.watching import patched

DROPOUTS: dict[object, type[nn.Module]] = {
    F.dropout: nn.Dropout,
    F.dropout1d: nn.Dropout1d,
    F.dropout2d: nn.Dropout2d,
    F.dropout3d: nn.Dropout3d,
    F.alpha_dropout: nn.AlphaDropout,
}


class LiveMode:
    REASON = "acts differently in train and eval mode"

    def __init__(self, tracer: BaseTracer) -> None:
        self._tracer, self._is_live = tracer, tracer.context.live_modes
        self.split_norm: nn.Module | None = None  # the one that is being traced

    def break_graph(self, *_: Any) -> NoReturn:
        self._tracer.break_graph(self.REASON)

    __bool__ = __int__ = __float__ = __eq__ = break_graph
    __hash__ = object.__hash__

    def keeps(self, module: nn.Module) -> bool:
        """Whether a module that does nothing in eval mode must stay in the graph."""
        return self._is_live and not isinstance(module, nn.Identity)

    def eval_arguments(self, dropout: Function, call: Call) -> tuple[Args, Kwargs]:
        bound = call.on(inspect.signature(dropout).bind)
        bound.apply_defaults()
        if not isinstance(bound.arguments["p"], int | float):
            self.break_graph()
        return (bound.arguments.pop("input"),), {**bound.arguments, "training": False}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        def get(module: nn.Module) -> object:
            is_live = self._is_live and module is not self.split_norm
            return self if is_live and not self._tracer.is_paused() else vars(module)["training"]

        def put(module: nn.Module, value: bool) -> None:
            vars(module)["training"] = value

        return patched(nn.Module, "training", property(get, put))

    @contextlib.contextmanager
    def entering(self, module: nn.Module, args: tuple[object, ...]) -> Iterator[None]:
        example = args[0]._example if len(args) == 1 and isinstance(args[0], ValueProxy) else None
        with self._tracer.paused():
            splits = self._is_live and can_split(module, example)
        before, self.split_norm = self.split_norm, module if splits else None
        try:
            yield
        finally:
            self.split_norm = before

    @contextlib.contextmanager
    def as_eval(self) -> Iterator[None]:
        before, self._is_live = self._is_live, False
        try:
            yield
        finally:
            self._is_live = before


def _dropout_functions(graph: fx.Graph) -> list[fx.Node]:
    return [n for n in graph.nodes if n.op == "call_function" and meta_of(n).only_in_training]


@contextlib.contextmanager
def in_training(module: nn.Module, graph: fx.Graph, opaque: set[nn.Module]) -> Iterator[None]:
    """Switches the traced code and its graph to train mode, but not the modules that both call."""
    called = {inner for outer in opaque for inner in outer.modules()}
    splits = graph.find_nodes(op="call_function", target=batch_norm_of)
    called |= {fetch(module, str(norm_path(node))) for node in splits}
    traced = [m for m in module.modules() if m not in called and not is_stock_leaf(m)]

    def switch(training: bool) -> None:
        for m in traced:
            m.training = training
        for node in _dropout_functions(graph):
            node.update_kwarg("training", training)

    switch(True)
    try:
        yield
    finally:
        switch(False)


def add_dropout_modules(gm: GraphModule) -> None:
    """A module follows the mode by itself, where a flag in the graph would be frozen."""
    graph, homes = gm.graph, {}
    base = scope_of(gm).module_path
    for old in _dropout_functions(graph):
        module = DROPOUTS[old.target](old.kwargs["p"])
        with graph.inserting_before(old):
            node = graph.call_module(
                gm.add_private(old.name, module, meta_of(old).scope.module_path), old.args
            )
        old.replace_all_uses_with(set_meta(node, meta_of(old)))
        graph.erase_node(old)
        homes[node] = join(meta_of(node).scope.module_path.removeprefix(base).lstrip("."), old.name)
    gm.tidy(homes)
