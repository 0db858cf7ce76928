"""The function behind a lookup table, as JSON text, so that it can also be applied to floats.

A formula is a list of aten calls, each `[name, args, kwargs]`. In those, `[n]` stands for the input
if n is 0, and else for the result of call n. Files hold formulas, so only known names are run.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxq._torch import DispatchMode
from fxq.errors import InputError
from fxq.ops.vocabulary import ELEMENTWISE_KINDS, OP_TYPES

_NAMES = {op.name for op in OP_TYPES if op.kind in ELEMENTWISE_KINDS}
_NAMES |= {"clone", "rsub", "reciprocal", "log_sigmoid_forward"}  # what torch makes of some


def _first(result: object) -> Any:
    return result[0] if isinstance(result, tuple) else result


class _Recorder(DispatchMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.values, self.calls = [x], list[Any]()

    def _described(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        places = [n for n, known in enumerate(self.values) if known is value]
        return places[-1:] or value.item()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        named = {name: self._described(value) for name, value in (kwargs or {}).items()}
        self.calls.append([func.overloadpacket.__name__, [*map(self._described, args)], named])
        self.values.append(_first(result))
        return result


def formula_of(function: Callable[[Tensor], Tensor]) -> str:
    with _Recorder(x := torch.ones(2, dtype=torch.float32, device="cpu")) as recorder:
        function(x)
    return json.dumps(recorder.calls, separators=(",", ":"), default=str)


def apply_formula(formula: str, x: Tensor) -> Tensor:
    calls, values = json.loads(formula or "null"), [x.clone()]
    if calls is None or any(name.removesuffix("_") not in _NAMES for name, *_ in calls):
        raise InputError(
            "A value lies far outside calibration, and a lookup table that it reaches has no "
            "float form. Check the input, or quantize the float model again on data like it."
        )

    def read(value: Any) -> Any:
        return values[value[0]] if isinstance(value, list) else value

    for name, args, kwargs in calls:
        named = {key: read(value) for key, value in kwargs.items()}
        values.append(_first(getattr(torch.ops.aten, name)(*map(read, args), **named)))
    return values[-1]
