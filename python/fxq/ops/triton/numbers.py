"""Loading, storing and rounding floats in a kernel, to the same bits as on the CPU."""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
SMALLEST = tl.constexpr(1.1754943508222875e-38)
NO_FRACTION = tl.constexpr(12582912.0)  # adding 1.5 * 2^23 rounds half to even


@triton.jit
def is_finite(x):
    return tl.abs(x) < INFINITY


@triton.jit
def clamp(x, low, high):
    """Clamps, and lets NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def whole(x):
    return (x + NO_FRACTION) - NO_FRACTION


@triton.jit
def as_float(x):
    if x.dtype == tl.bfloat16:  # by hand, because Triton's interpreter flushes denormals
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:  # noqa: RET505  (Triton compiles what follows a return)
        return x.to(tl.float32)


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    if dtype == tl.bfloat16:  # by hand, because Triton's interpreter truncates where a GPU rounds
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:  # noqa: RET505
        return x.to(dtype)


@triton.jit
def store(to, value, present):
    tl.store(to, narrowed(value, to.dtype.element_ty), present)


@triton.jit
def divide(x, by):
    return tl.div_rn(x, tl.zeros_like(x) + by)
