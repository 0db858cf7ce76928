"""Runs a module of the user's by its part of a graph where that is true to it, and else in Python.

A graph stands for many modules. Each of them that holds some of the quantized work has a `Part` as
its `forward`, so Python code can call any of them, and the code around an edit loses the least.
"""

import contextlib
import ctypes
import inspect
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from fxq._torch import (
    Args,
    Function,
    Kwargs,
    assume_constant,
    buffers_of,
    is_in_backward,
    is_in_forward_ad,
    tree_map_only,
)
from fxq.errors import InputError, warn
from fxq.executor.intrinsics import assumes, refuse, stands_in_for
from fxq.ir.input_guards import GUARDS, bind_placeholders
from fxq.ir.outline import ModuleCall, Value
from fxq.ir.plan import Plan
from fxq.locks import cached_property
from fxq.ops import native
from fxq.paths import join, where
from fxq.runtime.cutting import Cut, Slice
from fxq.runtime.edits import Edits, Watch
from fxq.runtime.executor import python_call
from fxq.runtime.guards import is_plain, python_forward
from fxq.runtime.slicing import InseparableError, Slicer
from fxq.runtime.state import scope_of, state_of

_MOST_SLICES = 16  # of one part, each for another set of hooked modules


def slicer_of(view: fx.GraphModule) -> Slicer | None:
    state = state_of(view)
    if state.slicer is None and state.outline is not None:
        state.slicer = Slicer(view, state.outline, state.guards, state.plan or Plan())
    return state.slicer


def describe_edits(view: nn.Module, edits: Edits) -> str | None:
    if edits.change is None and not edits.called:
        return None
    path, change = edits.change or (min(edits.called), "has a new hook, forward or wrapper")
    subject = where(join(scope_of(view).module_path, path))
    return f"{subject[0].upper()}{subject[1:]} {change}"


def _takes(slicer: Slicer, template: Any, given: Any, values: dict[str, object]) -> bool:
    """Whether arguments are like the trace's. It fills in `values`."""
    if isinstance(template, Value):
        if values.setdefault(template.name, given) is not given:
            return False
        if template.dtype is None or not isinstance(given, Tensor):
            return template.dtype is None and given is not None
        has_rank = not slicer.fixes_rank or given.dim() == template.rank
        is_alike = given.is_floating_point() == template.dtype.is_floating_point
        return has_rank and (given.dtype == template.dtype if slicer.fixes_dtype else is_alike)
    if type(template) is not type(given):
        return False
    if isinstance(template, dict):
        pairs = [(item, given.get(key)) for key, item in template.items()]
        return template.keys() == given.keys() and all(_takes(slicer, *p, values) for p in pairs)
    if isinstance(template, tuple | list):
        pairs = list(zip(template, given, strict=False))
        return len(template) == len(given) and all(_takes(slicer, *p, values) for p in pairs)
    return bool(template == given)


def _passes_input_guards(view: fx.GraphModule, args: Args, kwargs: Kwargs) -> bool:
    """Runs only the checks that open a graph, before which it has done nothing."""
    bound = inspect.signature(view.forward).bind(*args, **kwargs)
    interpreter = fx.Interpreter(view, garbage_collect_values=False)
    interpreter.env = bind_placeholders(view.graph, bound)
    for node in (node for node in view.graph.nodes if node.op != "placeholder"):
        if node.target not in (*GUARDS, operator.getitem, len):
            break
        try:
            interpreter.env[node] = interpreter.run_node(node)
        except InputError:
            return False
    return True


class _Shortcut(NamedTuple):
    """Leads a call straight to the executor, for as long as an earlier call's checks hold."""

    admits: Callable[[Args, Kwargs], bool]
    forward: Function
    basis: tuple[object, ...]


class _Runner:
    """What a part has worked out. It is never copied, and is dropped when its graph changes."""

    def __init__(self, view: Any, path: str) -> None:
        self.state = state = state_of(view)
        self.guards = [g for g in state.guards if not path or f"{g.path}.".startswith(f"{path}.")]
        self.view, self.path, self.module = view, path, self.guards[0].module
        self.is_lowered, self.is_alone = bool(state.plan and state.plan.is_lowered), False
        self.watch = Watch(self.guards, state.outline if self.is_lowered and not path else None)
        self.whole: Watch = _runner(view, "").watch if path else self.watch
        self.slices = dict[object, Slice | None]()
        steps = state.plan.steps if state.plan else []
        is_training = any(step.weight and step.weight.fake_quantizer for step in steps)
        self.has_steps = self.is_lowered or is_training
        self.is_calibrating = not self.has_steps and bool(state.plan and state.plan.edges)
        # Python code would take the uint8 that crosses such a border for numbers.
        names = (name for module in self.module.modules() for name in buffers_of(module))
        self.has_ports = any(name.startswith(("input_grid_", "output_grid_")) for name in names)
        self.settled: tuple[Edits, Slice | None] = Edits(), None
        self.numbers: list[tuple[nn.Module, str, object]] = []
        self.shortcut: _Shortcut | None = None

    @cached_property
    def call(self) -> ModuleCall:
        slicer: Any = slicer_of(self.view)
        return next(call for call in slicer.calls if call.path == self.path)

    @cached_property
    def position(self) -> float:
        """Where its own ranges come in. Dynamic and weight-only layers have none."""
        call, slicer = self.call, self.state.slicer
        modules = map(slicer.module_of, slicer.inside(call))
        has_ranges = any(getattr(m, "input_grid", None) is not None for m in modules)
        return slicer.calls.index(call) if has_ranges else -1

    def _is_in_doubt(self) -> bool:
        self.whole.edits()
        return self.position >= self.whole.trust.until

    def settle(self) -> tuple[Edits, Slice | None]:
        """Finds the edits, and the slice that is true to them if one is needed and there is one."""
        edits = self.watch.edits()
        if edits.change or not (self.path or edits.called) or self.has_ports:
            return edits, None
        if self.is_lowered and self.path and self._is_in_doubt():
            return edits, None
        if not (self.is_lowered or is_in_backward()):  # a checkpoint must repeat what it did
            self.is_alone = not self.state.is_running_a_slice
        found = self.slices.get(key := (edits.called, self.is_alone))
        if key not in self.slices or (found is not None and not found.is_current()):
            found = None
            with contextlib.suppress(InseparableError), torch.inference_mode(False):
                if slicer := slicer_of(self.view):
                    found = Cut(slicer, self.call, *key, self.whole.trust).make()
            self.slices = {**dict(list(self.slices.items())[-_MOST_SLICES:]), key: found}
        return edits, found

    def _marked(self, is_slice: bool, function: Function, args: Args, kwargs: Kwargs) -> object:
        """Lets the parts that this call reaches know who runs the observers at their borders."""
        if self.is_lowered:
            return function(*args, **kwargs)
        before, self.state.is_running_a_slice = self.state.is_running_a_slice, is_slice
        try:
            return function(*args, **kwargs)
        finally:
            self.state.is_running_a_slice = before

    def _in_python(self, reason: str | None, args: Args, kwargs: Kwargs) -> object:
        if self.has_ports and reason:
            raise InputError(f"{reason}, which a model with int8 inputs or outputs cannot follow.")
        if reason and not (self.path or torch.compiler.is_compiling()):
            warn(f"{reason}, so the code around it runs in Python, which is slower.")
        return self._marked(False, python_forward(self.module), (self.module, *args), kwargs)

    def _observed_in_python(self, edits: Edits, args: Args, kwargs: Kwargs) -> object:
        """In calibration, layers hold no observers. So the graph runs too, for its ranges alone."""
        slicer, values = slicer_of(self.view), dict[str, object]()
        is_replaced = any(not wrapped for guard in self.guards for _, wrapped in guard.replaced())
        if (
            slicer
            and not is_replaced
            and (not self.path or _takes(slicer, self.call.arguments, (args, kwargs), values))
        ):
            try:
                piece = Cut(slicer, self.call, (), self.is_alone, self.whole.trust).make()
                given = (tuple(values.values()), {}) if self.path else (args, kwargs)
                piece.observe(*tree_map_only(Tensor, Tensor.clone, given))
            except InseparableError:
                raise InputError(
                    f"{describe_edits(self.view, edits)}, which keeps calibration from reaching "
                    "its observers. Calibrate without that, or make that change before prepare."
                ) from None
        before, self.state.is_observed = self.state.is_observed, True
        try:
            return self._in_python(edits.change and describe_edits(self.view, edits), args, kwargs)
        finally:
            self.state.is_observed = before

    def _wants_gradient(self, edits: Edits, args: Args, kwargs: Kwargs) -> bool:
        """For an input, or for what has been wrapped around a layer, such as an adapter."""
        if not torch.is_grad_enabled():
            return False
        values = (*args, *kwargs.values(), *(self.module.parameters() if edits.called else ()))
        return any(isinstance(value, Tensor) and value.requires_grad for value in values)

    def _note_shortcut(self) -> None:
        known, made = self.watch.known, self.state.executor and self.state.executor.made
        if not (known and made and made[0]) or known[2] != Edits():
            self.shortcut = None
        elif self.shortcut is None or self.shortcut.basis[:2] != (known, made):
            own = native.Contents([vars(self.state)])  # a recompile replaces the runners
            gate = native.Gate([known[0], made[1], own], known[1], self.is_lowered)
            self.shortcut = _Shortcut(gate.admits, made[0], (known, made, gate))

    def fails_its_guards(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether Python can take over a call for which the graph has raised `InputError`."""
        is_final = self.has_ports or self.is_calibrating
        return not (is_final or _passes_input_guards(self.view, args, kwargs))

    def run(self, args: Args, kwargs: Kwargs) -> object:
        if torch.compiler.is_compiling():
            edits, piece = self.settled
            for module, name, value in self.numbers:
                assert getattr(module, name) == value  # which makes the compiler guard on it
        else:
            edits, piece = self.settle()
        if is_in_forward_ad() and self.has_steps:
            raise InputError("Forward-mode derivatives, as of torch.func.jvp, pass no rounding.")
        if self.is_lowered and not self.has_ports and self._wants_gradient(edits, args, kwargs):
            return self._in_python(None, args, kwargs)
        if piece is not None and self.path:
            values: dict[str, object] = {}
            if _takes(self.state.slicer, self.call.arguments, (args, kwargs), values):
                return self._marked(True, piece.run, tuple(values.values()), {})
        elif piece is not None or not (self.path or edits.change or edits.called):
            try:
                if piece is not None:
                    return self._marked(True, piece.run, args, kwargs)
                result = self.view.run(*args, **kwargs)
                if not torch.compiler.is_compiling():
                    self._note_shortcut()
                return result
            except InputError:
                if not self.fails_its_guards(args, kwargs):
                    raise
        if self.is_calibrating and not (self.path and self.state.is_observed):
            return self._observed_in_python(edits, args, kwargs)
        is_slower = edits.change is not None or self.has_ports
        return self._in_python(
            describe_edits(self.view, edits) if is_slower else None, args, kwargs
        )


def _runner(view: nn.Module, path: str) -> _Runner:
    runners = state_of(view).runners
    return runners.get(path) or runners.setdefault(path, _Runner(view, path))


def _settle_for_compiler(view_id: int, path: str) -> None:
    """Does now what the compiler cannot trace. It reads the table of runners only once."""
    # The compiler of torch 2.11 takes no module for a constant. The caller keeps this one alive.
    view = ctypes.cast(view_id, ctypes.py_object).value
    state, runner = state_of(view), _runner(view, path)
    for guard in state.guards if len(state.runners) < len(state.guards) else ():
        _runner(view, guard.path)
    state.is_running_a_slice = bool(path) and _runner(view, "").settled[1] is not None
    runner.settled, state.is_running_a_slice = runner.settle(), False
    found = (
        (g.module, k, vars(g.module).get(k, ...))
        for g in runner.guards
        if not g.is_live
        for k in g.settings
    )
    runner.numbers = [
        (module, name, value) for module, name, value in found if is_plain(value) and value == value
    ]


assume_constant(_settle_for_compiler)


def run_part(view: Any, path: str, args: Args, kwargs: Kwargs) -> object:
    if not state_of(view).is_guarded:
        return view.run(*args, **kwargs)
    if torch.compiler.is_compiling():
        _settle_for_compiler(id(view), path)
    return _runner(view, path).run(args, kwargs)


class Part:
    """The `forward` of the module at `path` in a graph."""

    shortcut: _Shortcut | None = None

    def __init__(self, view: nn.Module, path: str) -> None:
        self.view, self.path = view, path

    @property
    def __code__(self) -> CodeType:
        """torch.export and others ask a module's `forward` for its parameters."""
        return python_forward(_runner(self.view, self.path).module).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        module = _runner(self.view, self.path).module
        return inspect.signature(python_forward(module).__get__(module))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_dynamo_compiling():
            return run_part(self.view, self.path, args, kwargs)
        if (shortcut := self.shortcut) is not None and shortcut[0](args, kwargs):
            try:
                return shortcut[1](self.view, *args, **kwargs)
            except InputError:
                if not _runner(self.view, self.path).fails_its_guards(args, kwargs):
                    raise
        result = run_part(self.view, self.path, args, kwargs)
        runner = state_of(self.view).runners.get(self.path)
        self.shortcut = runner and runner.shortcut
        return result

    def __getstate__(self) -> dict[str, object]:
        return {"view": self.view, "path": self.path}


def _is_as_traced(view: nn.Module) -> tuple[bool, list[object], native.TensorWatch]:
    state, runner = state_of(view), _runner(view, "")
    edits, known = runner.watch.edits(), runner.watch.known
    assert known is not None
    is_whole = runner.is_lowered and (edits == Edits() or not state.is_guarded)
    return is_whole, [*known[0].containers, vars(state)], known[1]


@stands_in_for(run_part)
def _recorded_part(view: Any, path: str, args: Args, kwargs: Kwargs) -> object:
    if path or not assumes(_is_as_traced, view):
        refuse("it calls into a graph, or one that has been edited")
    return python_call(view, *args, **kwargs)


@stands_in_for(Part.__call__)
def _recorded_call(self: Part, /, *args: object, **kwargs: object) -> object:
    return run_part(self.view, self.path, args, kwargs)


def install_parts(view: fx.GraphModule) -> None:
    modules = {guard.path: guard.module for guard in state_of(view).guards if guard.is_bypassed}
    for module in modules.values():
        if getattr(vars(module).get("forward"), "view", None) is view:
            del vars(module)["forward"]
    slicer = slicer_of(view)
    firsts = {call.path: call for call in reversed(slicer.calls[1:])} if slicer else {}
    for path, call in firsts.items():
        if slicer and path in modules and slicer.is_worth_a_part(call):
            vars(modules[path]).setdefault("forward", Part(view, path))
