"""Checks a graph by running it and the module's own forward on the same call."""

from dataclasses import dataclass
from itertools import zip_longest
from types import MethodType
from typing import Any

from torch import Tensor, fx, nn

from fxq._torch import MEMBERS
from fxq.capture.tracing.context import Context
from fxq.ir.metadata import meta_of
from fxq.runtime.graph_module import used_paths
from fxq.tracking.calls import Call, placeholder_values
from fxq.tracking.snapshot import undone
from fxq.tracking.watching import AtenLog, call_stack


@dataclass(frozen=True)
class Mismatch:
    position: int  # how many aten ops agreed
    suspects: tuple[str, ...]  # the paths of the modules in which the two runs parted


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if (a.shape, a.dtype, a.layout) != (b.shape, b.dtype, b.layout):
            return False
        a, b = a.to_dense(), b.to_dense()
        return bool(((a == b) | ((a != a) & (b != b))).all())
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and _same(list(a.values()), list(b.values()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__dict__") and a is not b:
        return _same(vars(a), vars(b))
    return a is b or bool(a == b) or (a != a and b != b)


class Replay(nn.Module):
    """Runs a graph's code on a module's state.

    Each GraphModule is a class of its own, and each class slows the patching of `nn.Module` that
    every trace does. With one for each check, capture would take quadratic time.
    """

    def __init__(self, module: nn.Module, graph: fx.Graph, constants: dict[str, Tensor]) -> None:
        super().__init__()
        own = {
            name: vars(module)[name]
            for name in (*MEMBERS, *used_paths(graph))
            if name in vars(module)
        }
        vars(self).update(own, **constants, graph=graph)
        self.training = False
        code = graph.python_code("self")
        names = dict(code.globals)
        exec(code.src, names)
        self.forward = MethodType(names["forward"], self)


class _Locator(fx.Interpreter):
    """Runs a graph a node at a time, so that each aten op can be told its scope."""

    path = ""

    def run_node(self, n: fx.Node) -> object:
        self.path = meta_of(n).scope.module_path
        return super().run_node(n)

    def place_of(self, position: int, call: Call) -> tuple[str, ...]:
        with AtenLog(lambda: self.path) as log:
            try:
                self.run(initial_env=placeholder_values(self.module, call))
            except Exception:
                return (self.path,)
        return tuple(op.place for op in log.calls[position : position + 1])


def find_mismatch(
    context: Context, module: nn.Module, graph: Replay, call: Call
) -> Mismatch | None:
    """Compares aten ops as well as results, which a branch behind a zero weight does not change."""
    own, replayed, stateful = call.fresh(), call.fresh(), context.stateful_in(module)
    with undone(stateful), call_stack() as stack, context.log(module, stack) as expected:
        wanted = own.on(module.forward)
    with undone(stateful), AtenLog() as actual:
        try:
            got = replayed.on(graph.forward)
        except Exception as error:
            got = error
    pairs = enumerate(zip_longest(expected.calls, actual.calls))
    position = next(
        (i for i, (a, b) in pairs if not (a and b and a.signature == b.signature)), None
    )
    if position is None:
        # The arguments too, in case the forward changes them.
        agree = _same((wanted, own.args, own.kwargs), (got, replayed.args, replayed.kwargs))
        return None if agree else Mismatch(len(expected.calls), ())
    python = [op.place for op in expected.calls[position : position + 1]]
    with undone(stateful):
        return Mismatch(position, (*python, *_Locator(graph).place_of(position, call.fresh())))
