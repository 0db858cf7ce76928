"""Notes the module calls that a trace passes through, and the attributes that they read."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._torch import Args, Kwargs
from fxq.capture.tracing.base import BaseTracer
from fxq.capture.tracing.proxy import ValueProxy
from fxq.ir.metadata import Effect, meta_of
from fxq.ir.outline import ModuleCall, Outline, Value
from fxq.runtime.guards import is_plain
from fxq.tracking.watching import patched


def _template(item: Any, proxies: list[ValueProxy]) -> object:
    """Describes arguments or a result. It raises TypeError for what a graph could not pass on."""
    if isinstance(item, ValueProxy) and item.node.op != "get_attr":
        proxies.append(item)
        tensor = meta_of(item.node).tensor
        if tensor is None or not isinstance(item._example, Tensor):
            return Value(item.node.name)
        return Value(item.node.name, tensor.dtype, len(tensor.shape), tensor.dim_order)
    if type(item) in (tuple, list):
        return type(item)(_template(part, proxies) for part in item)
    if type(item) is dict and all(type(key) is str for key in item):
        return {key: _template(part, proxies) for key, part in item.items()}
    if is_plain(item) or type(item) is torch.dtype:
        return item
    raise TypeError


def _leaves_no_trace(last_before: fx.Node | None, graph: fx.Graph, results: set[fx.Node]) -> bool:
    """Whether each node since then that changes something also leads to a result."""
    leading = set(results)
    for node in reversed(graph.nodes):
        if node is last_before:
            break
        if node in leading:
            leading.update(node.all_input_nodes)
        elif meta_of(node).effect is not Effect.PURE:
            return False
    return True


class Outliner:
    def __init__(self, tracer: BaseTracer) -> None:
        self.calls, self._open = [ModuleCall("", -1)], [0]
        self._tracer = tracer
        self._overwritten: dict[int, tuple[ValueProxy, ModuleCall]] = {}
        self._reads = {paused: defaultdict[int, dict[str, int]](dict) for paused in (False, True)}

    def around(self, path: str, args: Args, kwargs: Kwargs, trace: Callable[[], Any]) -> object:
        call, graph = ModuleCall(path, self._open[-1]), self._tracer.graph
        last, given, results = next(iter(reversed(graph.nodes)), None), [], []  # type: ignore[var-annotated]
        with contextlib.suppress(TypeError):
            call.arguments = _template((tuple(args), dict(kwargs)), given)
        before = [proxy.node for proxy in given]
        self._open.append(len(self.calls))
        self.calls.append(call)
        try:
            result = trace()
        finally:
            self._open.pop()
        with contextlib.suppress(TypeError):
            call.result = _template(result, results)
            nodes = {proxy.node for proxy in results}
            # A proxy moves on to the node that changed it in place.
            changed = {p.node for p, node in zip(given, before, strict=True) if p.node is not node}
            is_described = call.arguments is not None and changed <= nodes
            self._overwritten |= {
                id(p): (p, call)
                for p in given
                if p.node in changed and not any(p is r for r in results)
            }
            call.is_separable = is_described and _leaves_no_trace(last, graph, nodes)
        return result

    def note_use(self, proxy: ValueProxy) -> None:
        """An argument that a call changed in place is its result, until a hook returns another."""
        if (found := self._overwritten.pop(id(proxy), None)) is not None:
            found[1].is_separable = False

    def roll_back(self, count: int) -> None:
        del self.calls[count:]
        for names in (names for reads in self._reads.values() for names in list(reads.values())):
            names.update(
                {name: count for name, position in list(names.items()) if position > count}
            )

    def outline(self, graph: fx.Graph) -> Outline:
        for node in graph.nodes:
            meta_of(node).values = (node.name,)
        results = set(graph.output_node().all_input_nodes)
        self.calls[0].is_separable = _leaves_no_trace(None, graph, results)
        return Outline(self.calls)

    def watching_reads(self) -> contextlib.AbstractContextManager[None]:
        reads, calls, is_paused = self._reads, self.calls, self._tracer.is_paused

        def read(module: nn.Module, name: str) -> object:
            reads[is_paused()][id(module)].setdefault(name, len(calls))
            return object.__getattribute__(module, name)

        return patched(nn.Module, "__getattribute__", read)

    def reads_of(self, module: nn.Module, is_inlined: bool) -> dict[str, int]:
        """The names, each with how many calls had begun when it was first read.

        The tracer is paused while a layer of torch's runs, and reads its own attributes.
        """
        own, paused = self._reads[False][id(module)], self._reads[True][id(module)]
        return own | {k: min(at, own.get(k, at)) for k, at in paused.items() if is_inlined}
