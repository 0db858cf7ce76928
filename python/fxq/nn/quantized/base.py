"""The bases of the int8 modules. Each holds its qparams as buffers, and calls one native op.

Given floats, which only happens for input far outside calibration, each computes in float.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Self

import torch
from torch import Tensor

from fxq._torch import MEMBERS, StateDict, buffers_of
from fxq.errors import InputError
from fxq.ops.buffers import FixedDtypeModule


def is_autocasting() -> bool:
    if not torch.jit.is_scripting():  # TorchScript only skips a plain condition
        return torch.is_autocast_enabled("cpu")
    return False


def under_autocast(dtype: torch.dtype) -> torch.dtype:
    """What a float conv or linear would now write, if it writes `dtype` otherwise."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if is_autocasting() and dtype != torch.float64:
            return torch.get_autocast_dtype("cpu")
    return dtype


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def refuse_gradient(x: Tensor) -> None:
    if needs_gradient(x):
        raise InputError(
            "No gradient can pass back through this int8 layer, and its input needs one. Call the "
            "model under torch.no_grad(), or train the result of prepare_qat_fx."
        )


class Int8Module(FixedDtypeModule):
    """The base of the int8 modules. With `debug`, one runs its op's definition."""

    debug: Final[bool]
    # Buffers that it has or lacks depending on the calibration data.
    _FOLLOW_THE_STATE = tuple[str, ...]()

    def __init__(self, debug: bool, **buffers: Tensor | None) -> None:
        super().__init__()
        self.debug = debug
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: object) -> None:
        if any(prefix + name in state for name in buffers_of(self).keys() - self._FOLLOW_THE_STATE):
            for name in buffers_of(self).keys() & self._FOLLOW_THE_STATE:
                saved, own = state.get(prefix + name), buffers_of(self)[name]
                if saved is None or own is None:
                    buffers_of(self)[name] = (
                        None if saved is None else torch.empty(saved.shape, dtype=torch.float32)
                    )
        super()._load_from_state_dict(state, prefix, *args)

    def __getattr__(self, name: str) -> Any:
        # Tells type checkers that buffers exist, and finds them sooner than nn.Module does.
        buffers = self.__dict__.get(MEMBERS[2], ())
        return buffers[name] if name in buffers else super().__getattr__(name)


@dataclass(frozen=True)
class FloatFormat:
    """The tensor that float gave where an int8 region ends."""

    dtype: torch.dtype = torch.float32
    dim_order: tuple[int, ...] = ()  # outermost first; empty if contiguous


def _in_order(y: Tensor, dim_order: list[int]) -> Tensor:
    if y.dim() != len(dim_order):
        return y
    inverse = [dim_order.index(dim) for dim in range(y.dim())]
    return y.permute(dim_order).contiguous().permute(inverse)


class FloatWriter(Int8Module):
    reorders: Final[bool]

    def __init__(self, result: FloatFormat, debug: bool, **buffers: Tensor | None) -> None:
        super().__init__(debug, **buffers)
        self.float_dtype, self.reorders = result.dtype, bool(result.dim_order)
        self.dim_order = list(result.dim_order) or [0]  # TorchScript cannot type an empty list

    def as_float_was(self, y: Tensor, follows_autocast: bool = False) -> Tensor:
        if y.dtype != torch.uint8:
            dtype = under_autocast(self.float_dtype) if follows_autocast else self.float_dtype
            y = y if y.dtype == dtype else y.to(dtype)
        if self.reorders:
            y = _in_order(y, self.dim_order)
        return y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # After `.half()` and the like, the float ops around this one expect the new dtype.
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype)).dtype
        return super()._apply(fn, recurse)
