"""Keeps `train()` and `eval()` working in graphs that will be trained.

While such a graph is traced, `self.training` is a stand-in. Handing it to dropout is understood.
Any other use refuses the module, which then keeps its Python forward and so its two modes. The
exception is a subclass of batch norm, which `norms.py` may split into the norm and the rest.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch.nn.functional as F
from torch import fx, nn

from fxq.capture.calls import Call
from fxq.capture.context import is_stock_leaf
from fxq.capture.normalise import norm_path
from fxq.capture.norms import can_split
from fxq.capture.proxy import ValueProxy
from fxq.capture.watching import patched
from fxq.ir.metadata import facts_of, set_facts
from fxq.nn.qat import batch_norm_of
from fxq.paths import fetch, join
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import scope_of

if TYPE_CHECKING:
    from fxq.capture.tracer import Tracer

DROPOUTS: dict[Any, type[nn.Module]] = {
    F.dropout: nn.Dropout,
    F.dropout1d: nn.Dropout1d,
    F.dropout2d: nn.Dropout2d,
    F.dropout3d: nn.Dropout3d,
    F.alpha_dropout: nn.AlphaDropout,
}


class LiveMode:
    REASON = "acts differently in train and eval mode"

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer, self._is_live = tracer, tracer.context.live_modes
        self.split_norm: nn.Module | None = None  # the one that is being traced

    def refuse(self, *_: Any) -> NoReturn:
        self._tracer.refuse(self.REASON)

    __bool__ = __int__ = __float__ = __eq__ = refuse
    __hash__ = object.__hash__

    def keeps(self, module: nn.Module) -> bool:
        """Whether a module that does nothing in eval mode must stay in the graph."""
        return self._is_live and not isinstance(module, nn.Identity)

    def eval_arguments(self, dropout: Any, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = call.on(inspect.signature(dropout).bind)
        bound.apply_defaults()
        if not isinstance(bound.arguments["p"], int | float):
            self.refuse()
        return (bound.arguments.pop("input"),), {**bound.arguments, "training": False}

    def watching(self) -> contextlib.AbstractContextManager[None]:
        def get(module: nn.Module) -> Any:
            is_live = self._is_live and module is not self.split_norm
            return self if is_live and not self._tracer.is_paused() else vars(module)["training"]

        def put(module: nn.Module, value: bool) -> None:
            vars(module)["training"] = value

        return patched(nn.Module, "training", property(get, put))

    @contextlib.contextmanager
    def entering(self, module: nn.Module, args: tuple[Any, ...]) -> Iterator[None]:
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
    return [n for n in graph.nodes if n.op == "call_function" and facts_of(n).only_in_training]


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


def add_dropout_modules(graph_module: GraphModule) -> None:
    """A module follows the mode by itself, where a flag in the graph would be frozen."""
    graph, homes = graph_module.graph, {}
    base = scope_of(graph_module).module_path
    for old in _dropout_functions(graph):
        module = DROPOUTS[old.target](old.kwargs["p"])
        with graph.inserting_before(old):
            node = graph.call_module(graph_module.add_private(old.name, module), old.args)
        old.replace_all_uses_with(set_facts(node, facts_of(old)))
        graph.erase_node(old)
        homes[node] = join(
            facts_of(node).scope.module_path.removeprefix(base).lstrip("."), old.name
        )
    graph_module.tidy(homes)
