"""Runs one node on the example, and notes what it does."""

import inspect
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxq._torch import Dropout, Function, storage_of
from fxq.capture.tracing.graph_break import GraphBreak
from fxq.capture.tracing.proxy import Unknown
from fxq.ir.metadata import Effect
from fxq.tracking.calls import Call
from fxq.tracking.watching import AtenLog

_GIVES_SIZE = {"shape", "size", "dim", "ndim", "numel", "item", "device", "dtype", len}


@dataclass(frozen=True)
class Evaluated:
    value: Any
    effect: Effect = Effect.PURE
    macs: int = 0


def evaluate(function: Function, call: Call) -> Evaluated:
    leaves = call.leaves()
    with AtenLog() as log:
        value = call.on(function)
    written = {storage for aten in log.calls for storage in aten.writes}
    changed = [leaf for leaf in leaves if isinstance(leaf, Tensor) and storage_of(leaf) in written]
    effect = Effect.PURE
    if changed:
        effect = (
            Effect.IN_PLACE if call.args and value is call.args[0] is changed[0] else Effect.UNKNOWN
        )
    if list(map(id, call.leaves())) != list(map(id, leaves)):
        raise GraphBreak.here("has one of its lists or dicts changed by a call that is not traced")
    return Evaluated(value, effect, sum(aten.macs for aten in log.calls))


def guess(target: object, call: Call) -> Evaluated:
    """The outcome when an input has no example: all that can be told is whether it is a tensor."""
    spelling = call.args[1] if target is getattr else target
    has_tensor = any(leaf is Unknown.TENSOR or isinstance(leaf, Tensor) for leaf in call.leaves())
    is_arithmetic = getattr(target, "__module__", "") in (operator.add.__module__, "math")
    is_size = spelling in _GIVES_SIZE or (is_arithmetic and not has_tensor)
    return Evaluated(Unknown.OTHER if is_size else Unknown.TENSOR)


def is_identity_in_eval(function: Any, call: Call, value: Any) -> bool:
    """Whether a call is dropout or the like, switched off."""
    if isinstance(function, nn.Module):
        return isinstance(function, nn.Identity) or (
            isinstance(function, Dropout) and not function.training
        )
    if not inspect.isfunction(function) or "training" not in function.__code__.co_varnames:
        return False
    arguments = call.on(inspect.signature(function).bind).arguments
    unchanged = (
        "dropout" in function.__name__ if isinstance(value, Unknown) else value is call.args[0]
    )
    return arguments.get("training") is False and unchanged
