"""Captures a whole model: as one graph if it can, and else as one in each module that traces."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from fxq._torch import Conv, Function, without_autocast
from fxq.capture.tracing.arguments import takes_only_required
from fxq.capture.tracing.context import Context, is_stock_leaf
from fxq.capture.tracing.train_mode import add_dropout_modules
from fxq.capture.units import Unit, capture_unit, mismatch_of
from fxq.capture.weight_log import Uses, WeightLog
from fxq.errors import CaptureError
from fxq.ir.ops import op_of, product_with_weight
from fxq.locks import Lock
from fxq.ops.vocabulary import WEIGHTED_KINDS, op_type_of
from fxq.paths import join
from fxq.runtime.graph_module import GraphModule, install, replace_module, rooms_among
from fxq.runtime.guards import settings_of
from fxq.runtime.state import state_of
from fxq.tracking.calls import Call, Example, Run, signature_of
from fxq.tracking.randomness import private_draws
from fxq.tracking.snapshot import undone
from fxq.tracking.watching import call_stack, intercepted

# Tracing patches nn.Module for the whole process.
_ONE_AT_A_TIME = Lock()
_LISTED = (nn.Linear, Conv, nn.Embedding, nn.EmbeddingBag, nn.RNNBase)
_CHECKED_CALLS = 4  # of a module that the example calls many times


@dataclass
class CaptureReport:
    """What `summary` needs to know about the parts of a model that are in no graph."""

    macs: dict[str, int] = field(default_factory=dict)  # on the example, by innermost module
    untraced: dict[str, str] = field(default_factory=dict)  # module path to reason
    weighted: dict[str, nn.Module] = field(default_factory=dict)  # the modules to list
    uses: dict[int, Uses] = field(default_factory=dict)  # by the id of each weight
    stateful: list[str] = field(default_factory=list)  # the modules that change as it runs
    repeated: list[str] = field(default_factory=list)  # the graphs that it calls more than once


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    with _ONE_AT_A_TIME.held(), torch.inference_mode(False), torch.no_grad():
        # The fused attention path would hide its products from the count.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)


def _survey(context: Context, model: nn.Module, example: Example, uses: dict[int, Uses]) -> None:
    """Runs the example, to count its work and to find the modules that change while it runs."""
    touched: list[nn.Module] = []
    with_grad: list[nn.Module] = []

    def note_assignment(original: Function, module: nn.Module, name: str, value: object) -> None:
        touched.extend([module, *stack[-1:]] if module in context.index else [])
        original(module, name, value)

    def note_grad_mode(module: nn.Module, _: Call) -> None:
        with_grad.extend([module] if torch.is_grad_enabled() and module in context.index else [])

    with undone(model.modules()) as snapshot, call_stack(note_grad_mode) as stack:
        assignments = intercepted(nn.Module, "__setattr__", note_assignment)
        with (
            assignments,
            context.log(model, stack) as log,
            WeightLog(model, uses, log.place) as weights,
        ):
            try:
                example.fresh().on(model)
            except Exception as error:
                raise CaptureError(
                    f"The model cannot run on the example: {type(error).__name__}: {error}\n"
                    "example_inputs and example_kwargs must be arguments for one call of it."
                ) from error
        touched += snapshot.changed()
    for module in touched:
        context.mark_stateful(module)
    for module in with_grad if weights.differentiates else ():
        context.sealed.setdefault(module, "is differentiated by the model's own code")
    for op in log.calls:
        context.macs[op.place] += op.macs


def _can_host(module: nn.Module) -> bool:
    """Whether a graph could stand in for this forward on every call, and be of any use there."""
    if is_stock_leaf(module):
        op = op_type_of(type(module))
        return op is not None and op.kind in WEIGHTED_KINDS
    has_weights = any(t.dim() > 1 for t in (*module.parameters(), *module.buffers()))
    return has_weights and takes_only_required(signature_of(module))


class _Descent:
    """Runs the example, and captures each module at the moment that Python code calls it."""

    def __init__(self, context: Context, root: Unit | None) -> None:
        self.context, self.root = context, root
        self.units: dict[nn.Module, Unit] = {}
        self.checks: Counter[nn.Module] = Counter()
        self.busy = False

    def run(self, model: nn.Module, example: Example) -> list[Unit]:
        while True:
            # A unit that fails on a later call has hidden its children from this run.
            self.lost_a_unit = False
            self.calls: Counter[nn.Module] = Counter()
            self.covering: list[Unit | None] = []
            with undone(model.modules()), call_stack(self._enter) as self.stack:
                example.fresh().on(model)
            if not self.lost_a_unit:
                return list(self.units.values())

    def _enter(self, module: nn.Module, call: Call) -> None:
        if self.busy:
            return
        depth = len(self.stack) - 1
        # Pre-hooks can call modules before their own is entered, which leaves gaps.
        self.covering = (self.covering + [None] * depth)[:depth]
        unit = self.covering[-1] if depth else self.root
        if unit is None or module in unit.opaque:
            self.busy = True
            try:
                with torch.inference_mode(False), torch.no_grad(), without_autocast():
                    unit = self._unit_for(module, call)
            finally:
                self.busy = False
        self.covering.append(unit)

    def _unit_for(self, module: nn.Module, call: Call) -> Unit | None:
        context = self.context
        if module in context.sealed:
            return Unit(module, fx.Graph(), set(), {})  # covers all inside it, and is never kept
        standalone = module in context.standalone
        if (
            module not in context.index
            or context.why_untraceable(module)
            or not (standalone or _can_host(module))
        ):
            return None
        unit = self.units.get(module)
        self.checks[module] += 1
        self.calls[module] += 1
        values = (*call.args, *call.kwargs.values())
        if not standalone and not all(isinstance(value, Tensor) for value in values):
            context.graph_breaks[module] = "is called with arguments that are not tensors"
        elif unit is None:
            unit = capture_unit(context, module, call)
            self.units.update({module: unit} if unit else {})
        elif self.checks[module] <= _CHECKED_CALLS and mismatch_of(context, unit, call):
            context.graph_breaks[module] = "acts differently from one call to the next"
        if module in context.graph_breaks:
            self.lost_a_unit |= self.units.pop(module, None) is not None
            return None
        return unit


def _descend_blindly(context: Context, modules: list[nn.Module]) -> list[Unit]:
    """Captures modules without an example, by trying each one's children in turn."""
    units, seen = [], set()
    while modules:
        module = modules.pop()
        if module in seen or is_stock_leaf(module):
            continue
        seen.add(module)
        unit = capture_unit(context, module, None) if _can_host(module) else None
        modules += unit.opaque if unit else module.children()
        units += [unit] if unit else []
    return units


def _install(context: Context, unit: Unit) -> None:
    view = unit.as_view(context)
    ops = (op_of(view, node) for node in unit.graph.nodes)
    has_product = any(product_with_weight(view, node) for node in unit.graph.nodes)
    if has_product or any(op and op.type.kind in WEIGHTED_KINDS for op in ops):
        add_dropout_modules(view)
        install(view)


def _install_whole(context: Context, unit: Unit) -> None:
    view = unit.as_view(context)
    state_of(view).rooms = rooms_among(unit.guards)
    add_dropout_modules(view)
    install(view)


def _as_model(context: Context, unit: Unit, preserved: Mapping[str, list[str]]) -> GraphModule:
    path, scopes = context.index.scope_of(unit.module).module_path, context.index.scopes
    vars(unit.module).update(unit.constants)
    model = GraphModule.replacing(
        unit.module, unit.graph, lambda inner: scopes.get(join(path, inner))
    )
    for name in preserved.get(path, ()):
        model.preserve(unit.module, name)
    add_dropout_modules(model)
    state_of(model).fixed = frozenset(
        settings_of(unit.module).keys() & (unit.guards[0].reads or ())
    )
    state_of(model).fixed |= state_of(unit.module).fixed
    return model


def _check_standalone(context: Context, units: list[Unit]) -> None:
    for module in context.standalone - {unit.module for unit in units}:
        reason = context.why_untraceable(module) or "is not called by the example"
        raise CaptureError(
            f"{context.index.scope_of(module).module_path!r} cannot be a standalone module, "
            f"because it {reason}. A standalone module must trace as one graph."
        )


def _report(context: Context, model: nn.Module, survey: CaptureReport) -> None:
    survey.macs = {path: macs for path, macs in context.macs.items() if macs}
    for module in model.modules():
        path = context.index.scope_of(module).module_path
        if (obstacle := context.obstacle(module)) and module not in context.standalone:
            survey.untraced[path] = obstacle
        if module in context.stateful:
            survey.stateful.append(path)
        if path in survey.macs or isinstance(module, _LISTED):
            survey.weighted[path] = module


def capture(
    model: nn.Module, context: Context, example: Example | None, preserved: Mapping[str, list[str]]
) -> tuple[nn.Module, CaptureReport]:
    """Turns a working copy into a model with graphs. Without an example, they go unchecked.

    `preserved` has, by module path, the attributes to keep if that module becomes a GraphModule.
    """
    survey = CaptureReport()
    with _capturing(), private_draws(model.modules()):
        if example:
            _survey(context, model, example, survey.uses)
        # generate() calls forward in ways that no one graph covers.
        replaceable = not (
            context.keeps_root or hasattr(model, "generate") or context.obstacle(model)
        )
        root = None
        if replaceable and not isinstance(example, Run):
            root = capture_unit(context, model, example)
        if root and not root.opaque:
            units = []
        elif example:
            units = (descent := _Descent(context, root)).run(model, example)
            repeated = (unit.module for unit in units if descent.calls[unit.module] > 1)
            survey.repeated = [context.index.scope_of(module).module_path for module in repeated]
        else:
            units = _descend_blindly(context, list(root.opaque) if root else [model])
        _check_standalone(context, units)
        _report(context, model, survey)
        # Inner units come later in the list, and must be in place before their parents take them.
        for unit in reversed(units):
            if unit.module in context.standalone:
                replace_module(model, unit.module, _as_model(context, unit, preserved))
            else:
                _install(context, unit)
        if root and (context.makes_plain_graph or isinstance(model, fx.GraphModule)):
            return _as_model(context, root, preserved), survey
        if root:
            _install_whole(context, root)
        return model, survey
