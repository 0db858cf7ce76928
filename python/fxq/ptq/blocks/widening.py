"""Multiplies 16-bit floats in float32, on a CPU for which torch has only slow loops for them.

The sums are in float32 either way, so this changes nothing but their order.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Args, DispatchMode, Kwargs, has_cpu_products

_FEWEST_ROWS, _MOST_WEIGHTS = 16, 1 << 22  # the second are widened at a time
_aten = torch.ops.aten


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    wide, y = x.float(), x.new_empty(*x.shape[:-1], matrix.size(1))
    step = max(1, _MOST_WEIGHTS // len(matrix))
    for at in (slice(start, start + step) for start in range(0, matrix.size(1), step)):
        part = wide @ matrix[:, at].float()
        y[..., at] = part if bias is None else part.add_(bias.expand_as(y)[..., at])
    return y


class _Widening(DispatchMode):
    def __init__(self, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.dtypes = dtypes

    def _suits(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> bool:
        given = (x, matrix) if bias is None else (x, matrix, bias)
        are_alike = all(t.is_cpu and t.dtype == x.dtype and not t.is_nested for t in given)
        if not (are_alike and x.dtype in self.dtypes and matrix.dim() == 2 and x.dim() > 1):
            return False
        return x.size(-1) == len(matrix) and x.numel() >= _FEWEST_ROWS * len(matrix) > 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        operands: Any = None
        if func is _aten.mm.default:
            operands = (*args, None)
        elif func is _aten.addmm.default:
            operands = (*args[1:], args[0])
        elif func is _aten.linear.default:  # which inference mode does not take apart
            operands = (args[0], args[1].t(), *(*args, None)[2:3])
        if operands and not (kwargs or types) and self._suits(*operands):
            return _product(*operands)
        return func(*args, **(kwargs or {}))


def widened_products(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    dtypes = {p.dtype for p in model.parameters() if p.is_cpu and p.dim() > 1}
    slow = {dtype for dtype in dtypes if not has_cpu_products(dtype)}
    return _Widening(slow) if slow else contextlib.nullcontext()
