"""Chooses for each call between a recording that fits it, a new recording, and Python."""

import contextlib
import gc
import math
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fxq._torch import Args, Function, Kwargs, is_in_forward_ad, is_watched
from fxq.executor.assembly import Recording, form_of, nodes_in
from fxq.executor.fusions import fuse
from fxq.executor.recorder import Recorder
from fxq.executor.trace import Refusal
from fxq.ops import native

_UNLIKE, _DIVERGED, _RAISED, _FOR_PYTHON, _STALE = range(1, 6)  # csrc/python/replay.h's
_MOST_RECORDINGS = 16  # of one module
# A recording or a wasted replay adds one to the debt. Past the credit, calls go to Python a while.
_CREDIT, _REPAID_BY_A_HIT, _LONGEST_PAUSE = 12, 1 / 8, 1024
# Layers that have the same code share recordings, which live for as long as one of them does.
_POOLS = weakref.WeakValueDictionary[object, "weakref.WeakSet[Recording]"]()


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A recording makes many small objects, and a full collection takes ten times as long."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def record(
    function: Function, module: object, args: Args, kwargs: Kwargs, fuses: bool
) -> Recording | None:
    """None if an op has raised, which says nothing of the next call."""
    recorder = Recorder()
    try:
        result, trace = recorder.run(function, module, args, kwargs), recorder.trace
        with contextlib.suppress(Refusal):
            if trace.refusal is None:
                seen = set[int]()
                forms = [form_of(trace, each, seen) for each in (result, *trace.writes)]
                results = [node for form in forms for node in nodes_in(form)]
                fuse(trace, results) if fuses else trace.prune(results)
                return Recording(trace, forms[0], forms[1:])
        return None if trace.has_failed else Recording(trace, None, [])
    finally:
        recorder.forget()


class _Bound(NamedTuple):
    run: Function
    recording: Recording
    held: list[object]


def _bind(recording: Recording, module: object) -> _Bound | None:
    binding = native.Binding(recording.native, module, held := list[object]())
    return _Bound(binding.run, recording, held) if binding.holds() else None


class Replay:
    """Stands for `function(module, ...)`, for one module."""

    def __init__(self, function: Function, kind: object) -> None:
        self.function, self.pool = function, _POOLS.setdefault((function, kind), weakref.WeakSet())
        self.bound: tuple[_Bound, ...] = ()  # the latest to be used first. Threads swap it whole
        self._debt, self._pause = 0.0, math.inf if os.environ.get("FXQ_EXECUTOR") == "0" else 0

    def __call__(self, module: object, args: Args, kwargs: Kwargs) -> tuple[Any] | None:
        """The result in a tuple, or None if the caller is to run the Python code."""
        bound, outcome = self.bound, _UNLIKE
        if self._pause > 0:
            self._pause -= 1
            return None
        if bound:
            outcome = bound[0].run(args, kwargs)
            if type(outcome) is tuple:
                if self._debt > 0:
                    self._debt -= _REPAID_BY_A_HIT
                return outcome
            if outcome == _FOR_PYTHON and len(bound) == 1:
                return None
        if (
            outcome == _RAISED
            or is_watched()
            or is_in_forward_ad()
            or torch.is_autocast_enabled("cpu")
        ):
            return self._charge() if outcome == _RAISED else None
        return self._search(
            module, args, kwargs, bound[:1] if outcome in (_UNLIKE, _DIVERGED) else ()
        )

    @property
    def refusal(self) -> str | None:
        """Why the latest call was left to Python, if its code is the reason."""
        return next((each.recording.refusal for each in self.bound), None)

    def _charge(self) -> Any:
        self._debt = min(self._debt + 1, 2 * _CREDIT)
        if self._debt > _CREDIT:
            self._pause = min(2 ** int(self._debt - _CREDIT), _LONGEST_PAUSE)

    def _candidates(self, module: object, tried: tuple[_Bound, ...]) -> Iterator[_Bound | None]:
        """A refusal rests on what was read up to it, which other calls may read too, so is last."""
        own = {each.recording: each for each in self.bound}
        others = [recording for recording in list(self.pool) if recording not in own]
        yield from (b for b in own.values() if not b.recording.refusal and b not in tried)
        yield from (b for b in own.values() if b.recording.refusal)
        for recording in sorted(others, key=lambda recording: bool(recording.refusal)):
            yield _bind(recording, module)

    def _attempt(self, bound: _Bound | None, module: object, args: Args, kwargs: Kwargs) -> Any:
        if bound is None:
            return _UNLIKE
        recording, outcome = bound.recording, bound.run(args, kwargs)
        if outcome == _STALE:
            if recording.refusal:  # Python code that writes to its module makes it so on each call
                self._charge()
            bound = _bind(recording, module)
            self.bound = tuple(
                filter(None, (bound if b.recording is recording else b for b in self.bound))
            )
            outcome = bound.run(args, kwargs) if bound else _UNLIKE
        if bound and outcome != _UNLIKE:
            others = (each for each in self.bound if each.recording is not recording)
            self.bound = (bound, *others)[:_MOST_RECORDINGS]
        return outcome

    def _search(self, module: object, args: Args, kwargs: Kwargs, tried: tuple[_Bound, ...]) -> Any:
        for bound in self._candidates(module, tried):
            outcome = self._attempt(bound, module, args, kwargs)
            if type(outcome) is tuple:
                return outcome
            if outcome in (_RAISED, _FOR_PYTHON):
                return self._charge() if outcome == _RAISED else None
        self._charge()
        # A fused op may not take these shapes, or may lay its result out otherwise than is needed.
        for fuses in (True, False):
            if (recording := record(self.function, module, args, kwargs, fuses)) is None:
                return None
            outcome = self._attempt(_bind(recording, module), module, args, kwargs)
            if type(outcome) is tuple or outcome not in (_RAISED, _DIVERGED):
                self.pool.add(recording)
                return outcome if type(outcome) is tuple else None
            self.bound = self.bound[1:]
        return None
