"""Captures units. A unit is a module whose forward has become a verified graph."""

from dataclasses import dataclass, field

from torch import Tensor, fx, nn

from fxq.capture.tracing.context import Context
from fxq.capture.tracing.graph_break import GraphBreak
from fxq.capture.tracing.tracer import Tracer
from fxq.capture.tracing.train_mode import in_training
from fxq.capture.verify import Mismatch, Replay, find_mismatch
from fxq.ir.outline import Outline
from fxq.runtime.graph_module import GraphModule, used_paths
from fxq.runtime.guards import ModuleGuard, guards_of
from fxq.runtime.state import state_of
from fxq.tracking.calls import Call
from fxq.tracking.snapshot import undone

_RESERVED = ("graph", "code", "meta")


@dataclass
class Unit:
    module: nn.Module
    graph: fx.Graph
    opaque: set[nn.Module]
    constants: dict[str, Tensor]
    guards: list[ModuleGuard] = field(default_factory=list)
    outline: Outline | None = None

    def as_view(self, context: Context) -> GraphModule:
        view = GraphModule.view_of(self.guards, self.graph, context.index.scope_of(self.module))
        vars(view).update(self.constants)
        state_of(view).outline = self.outline
        return view


def _trace(context: Context, module: nn.Module, call: Call | None) -> Unit:
    while True:
        tracer = Tracer(context, module, call and call.fresh())
        with undone(module.modules()) as snapshot:
            graph = tracer.capture(module)
            changed = snapshot.changed(restored=context.stateful)
        if not changed:
            outliner, inlined = tracer.outliner, tracer.inlined
            reads = {m: outliner.reads_of(m, m in inlined) for m in module.modules()}
            guards = guards_of(module, inlined, reads)
            return Unit(
                module, graph, tracer.opaque, tracer.constants, guards, outliner.outline(graph)
            )
        if module in changed or context.stateful.issuperset(changed):
            raise GraphBreak("changes the model's state")
        for other in changed:
            context.mark_stateful(other)


def _compiled(unit: Unit) -> Replay:
    taken = [path for path in used_paths(unit.graph) if path.partition(".")[0] in _RESERVED]
    if taken:
        raise GraphBreak(f"has an attribute '{taken[0]}', whose name a GraphModule needs")
    try:
        return Replay(unit.module, unit.graph, unit.constants)
    except Exception as error:  # the generated code does not compile
        raise GraphBreak.of(error) from error


def mismatch_of(context: Context, unit: Unit, call: Call) -> Mismatch | None:
    mismatch = find_mismatch(context, unit.module, _compiled(unit), call)
    if mismatch is None and context.live_modes:
        with in_training(unit.module, unit.graph, unit.opaque):
            return find_mismatch(context, unit.module, _compiled(unit), call)
    return mismatch


def _blame(context: Context, module: nn.Module, call: Call, mismatch: Mismatch) -> Unit | None:
    """Breaks the graph at the innermost suspect without which it gets further."""
    paths = {path for suspect in mismatch.suspects for path in context.index.enclosing(suspect)}
    inner = {context.index.scope_of(m).module_path: m for m in module.modules() if m is not module}
    for path in sorted(paths & inner.keys(), key=lambda path: (-path.count("."), path)):
        if context.obstacle(inner[path]):
            continue
        context.graph_breaks[inner[path]] = "acts differently when it is traced"
        unit = _trace(context, module, call)
        remaining = mismatch_of(context, unit, call)
        if remaining is None or remaining.position > mismatch.position:
            return unit
        del context.graph_breaks[inner[path]]
    return None


def _checked_trace(context: Context, module: nn.Module, call: Call | None) -> Unit:
    unit = _trace(context, module, call)
    if call is None:
        _compiled(unit)
    while call and (mismatch := mismatch_of(context, unit, call)):
        retried = _blame(context, module, call, mismatch)
        if retried is None:
            raise GraphBreak("acts differently when it is traced")
        unit = retried
    return unit


def capture_unit(context: Context, module: nn.Module, call: Call | None) -> Unit | None:
    """Traces and verifies a module. After a graph break it gives None, and notes the reason."""
    if context.why_untraceable(module):
        return None
    try:
        return _checked_trace(context, module, call)
    except GraphBreak as graph_break:
        context.graph_breaks[module] = graph_break.reason
        return None
