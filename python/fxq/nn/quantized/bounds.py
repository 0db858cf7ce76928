"""Checks each float value that enters an int8 region against the bounds of calibration.

`definitions.is_far_out` has the rule. The region runs in float for a value that fails it, as
`ops/in_float.py` describes. A compiled graph cannot take that branch, so there it raises.
"""

import torch
from torch import Tensor

from fxq.errors import InputError, warn
from fxq.ops import definitions
from fxq.ops.devices import library

_FAINT = 1 / 32  # of the calibrated range, which leaves a value's peak 8 levels of 255


def bounds_for(
    low: float, high: float, qparams: Tensor | None = None, faintest: float = 0
) -> Tensor:
    """Makes the bounds from calibration's extremes, and the least peak that an item had.

    Values fail too if they are much fainter than that, and rounding would erase them.
    """
    if qparams is not None and high > low:
        ends = (qparams[2:] - qparams[1]) * qparams[0]
        low, high = min(low, float(ends[0].min())), max(high, float(ends[1].max()))
        faintest = min(faintest / 4, float((ends[1] - ends[0]).min()) * _FAINT)
    else:
        faintest = 0
    return torch.tensor([low, high, faintest], dtype=torch.float32, device="cpu")


def is_compiling() -> bool:
    if not torch.jit.is_scripting():  # TorchScript only skips a plain condition
        return torch.compiler.is_compiling()
    return False


def refuse(subject: str) -> None:
    raise InputError(
        f"{subject} is not finite, or lies far outside all that calibration saw there. Check how "
        "the input is scaled, or calibrate on inputs like it. To clip such values instead, convert "
        "with check_ranges=False."
    )


def fall_back(subject: str, may: bool) -> None:
    """Comes before a region runs in float."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if may:
            # With no names in it, Python shows it once, however many regions the input reaches.
            return warn(
                "An input is not finite, or lies far outside all that calibration saw, so this "
                "call computes in float, which is slow. Check how the input is scaled, "
                "or calibrate on inputs like it."
            )
    return refuse(subject)


def qparams_if_in_range(
    x: Tensor, qparams: Tensor, bounds: Tensor | None, subject: str, debug: bool
) -> Tensor | None:
    """Returns `qparams`, or None if `x` is far out. A compiler so keeps the check."""
    if bounds is None:
        return qparams
    if not torch.jit.is_scripting():
        if is_compiling():
            return torch.ops.fxq.expect_bounds(x, qparams, bounds, subject)
        if not debug:
            return _native_check(x, qparams, bounds)
    return None if definitions.is_far_out(x, bounds) else qparams


def _native_check(x: Tensor, qparams: Tensor, bounds: Tensor) -> Tensor | None:
    try:
        return torch.ops.fxq.bounded_qparams(x, qparams, bounds)
    except IndexError:
        return None


def _expect_bounds(x: Tensor, qparams: Tensor, bounds: Tensor, subject: str) -> Tensor | None:
    if (result := _native_check(x, qparams, bounds)) is None:
        refuse(subject)
    return result


library.define("expect_bounds(Tensor x, Tensor grid, Tensor bounds, str subject) -> Tensor")
library.impl("expect_bounds", _expect_bounds, "CompositeExplicitAutograd")
library.impl("expect_bounds", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(
    "fxq::expect_bounds", lambda x, qparams, *_: torch.empty_like(qparams), lib=library
)
