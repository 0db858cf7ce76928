"""The kernels. Tensors are dense, and are read in memory order, in which the channel changes every
`run` elements. A pointer that is None, like a capitalised argument, selects a variant at compile
time. Divisions are the exact kind, so that results equal the CPU's.

Triton reads a kernel's annotations as its signature, so only compile-time arguments have them.
"""

import triton
import triton.language as tl

from fxq.ops.triton.numbers import (
    INFINITY,
    LARGEST,
    SMALLEST,
    as_float,
    clamp,
    divide,
    is_finite,
    narrowed,
    store,
    whole,
)

TICKET = tl.constexpr(48)  # the bit of `skipped` from which the programs of one launch are counted
ONE_TICKET = tl.constexpr(1 << 48)


@triton.jit
def _place(index, channel, channels, run, PER_CHANNEL: tl.constexpr):
    """Where in memory the element with this index within its channel lies."""
    if PER_CHANNEL:
        return (index // run * channels + channel) * run + index % run
    return index


@triton.jit
def _input(x, residual, at, present):
    value = tl.load(x + at, present, 0)
    if residual is not None:
        other = tl.load(residual + at, present, 0)
        if value.dtype == tl.float64:
            value += other
        else:
            value = narrowed(as_float(value) + as_float(other), value.dtype)
    return as_float(value)


# ---- Ranges


@triton.jit
def _measure(x, residual, parts, size, run, PER_CHANNEL: tl.constexpr, BLOCK: tl.constexpr):
    """Program (c, p) writes the low, high and skipped count of its share of channel c."""
    channel, part, part_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    low, high = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], -INFINITY, tl.float32)
    skipped = tl.zeros([BLOCK], tl.float32)
    start = part.to(tl.int64) * BLOCK
    while start < size:
        index = start + tl.arange(0, BLOCK)
        at = _place(index, channel, tl.num_programs(0), run, PER_CHANNEL)
        value = _input(x, residual, at, index < size)
        usable = is_finite(value) & (index < size)
        low = tl.minimum(low, tl.where(usable, value, INFINITY))
        high = tl.maximum(high, tl.where(usable, value, -INFINITY))
        skipped += tl.where(is_finite(value), 0.0, 1.0)
        start += part_count * BLOCK
    own = parts + (channel * part_count + part) * 3
    tl.store(own, tl.min(low))
    tl.store(own + 1, tl.max(high))
    tl.store(own + 2, tl.sum(skipped))
    return tl.sum(skipped.to(tl.int64))


@triton.jit
def measure(x, parts, size, run, PER_CHANNEL: tl.constexpr, BLOCK: tl.constexpr):
    _measure(x, None, parts, size, run, PER_CHANNEL, BLOCK)


@triton.jit
def _current_range(min_val, max_val, seen, channel):
    low, high = tl.load(min_val + channel), tl.load(max_val + channel)
    known = low <= high
    if seen is not None:
        share = tl.load(seen + channel)
        low, high = tl.div_rn(low, share), tl.div_rn(high, share)
        known = (low <= high) & (share > 0)
    return tl.where(known, low, INFINITY), tl.where(known, high, -INFINITY)


@triton.jit
def _write_qparams(qparams, channel, low, high, rounding, ratio, first, last, least, symmetric):
    used = (low <= high) & (tl.load(rounding) + tl.zeros_like(low) != 0)
    low, high, zeros = tl.minimum(low, 0.0), tl.maximum(high, 0.0), tl.zeros_like(low)
    middle = tl.floor((zeros + first + last + 1) * 0.5)
    even = tl.div_rn(tl.maximum(-low, high), tl.maximum(last - middle, 1.0))
    scale = tl.where(symmetric != 0, even, divide(high * 0.5 - low * 0.5, (last - first) * 0.5))
    scale = tl.where(scale > 0, clamp(scale, least, LARGEST), 1.0)
    zero_point = clamp(whole(first - tl.div_rn(low, scale)), first, last)
    if ratio is not None:
        scale = clamp(scale * tl.load(ratio + channel), least, LARGEST)
    qparams += 4 * channel
    tl.store(qparams, tl.where(used, scale, 0.0))
    tl.store(qparams + 1, tl.where(symmetric != 0, middle, zero_point))
    tl.store(qparams + 2, zeros + first)
    tl.store(qparams + 3, zeros + last)


@triton.jit
def _moved(low, high, found_low, found_high, rate):
    new_low, new_high = tl.minimum(low, found_low), tl.maximum(high, found_high)
    if rate is not None:
        new_low = tl.where(low <= high, low + (rate * found_low - rate * low), new_low)
        new_high = tl.where(low <= high, high + (rate * found_high - rate * high), new_high)
    return new_low, new_high


@triton.jit
def observe(
    x,
    residual,
    parts,
    size,
    run,
    min_val,
    max_val,
    seen,
    skipped,
    observing,
    rate,
    floor,
    ceiling,
    qparams,
    rounding,
    ratio,
    first,
    last,
    least,
    symmetric,
    PER_CHANNEL: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Measures `x`, if there is one, moves each channel's range, and writes its `qparams`.

    If a channel has several `PARTS`, the program that finishes last does that for all channels.
    """
    channel, part_count = tl.program_id(0) + tl.arange(0, CHANNELS), tl.num_programs(1)
    is_last, is_on = part_count > 0, part_count > 0
    if observing is not None:
        is_on = tl.load(observing) != 0
    if x is not None:
        count = tl.where(is_on, _measure(x, residual, parts, size, run, PER_CHANNEL, BLOCK), 0)
        tl.debug_barrier()
        if PARTS > 1:
            total = (tl.num_programs(0) * part_count).to(tl.int64)
            is_last = (tl.atomic_add(skipped, count + ONE_TICKET) >> TICKET) == total - 1
            tl.atomic_add(skipped, -(total << TICKET), is_last)
            channel = tl.minimum(tl.arange(0, CHANNELS), tl.num_programs(0) - 1)
        else:
            tl.atomic_add(skipped, count)
    if is_last:
        low, high = _current_range(min_val, max_val, seen, channel)
        if x is not None:
            part = tl.minimum(tl.arange(0, PARTS), part_count - 1)
            own = parts + (channel[:, None] * part_count + part[None, :]) * 3
            found_low = tl.min(tl.load(own, volatile=True), 1)
            found_high = tl.max(tl.load(own + 1, volatile=True), 1)
            counts = found_low + tl.where(is_on, 0.0, INFINITY) <= found_high
            new_low, new_high = _moved(
                low, high, clamp(found_low, floor, ceiling), clamp(found_high, floor, ceiling), rate
            )
            tl.debug_barrier()  # every thread has read the state before any writes it
            tl.store(min_val + channel, new_low, counts)
            tl.store(max_val + channel, new_high, counts)
            if seen is not None:
                tl.store(seen + channel, tl.zeros_like(low) + 1.0, counts)
            low, high = tl.where(counts, new_low, low), tl.where(counts, new_high, high)
        if qparams is not None:
            _write_qparams(
                qparams, channel, low, high, rounding, ratio, first, last, least, symmetric
            )


@triton.jit
def count_values(x, size, inverse_width, first, copies, copy_count, bins, BLOCK: tl.constexpr):
    """Fills a histogram. Programs share several copies of it, so fewer wait on one address."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = as_float(tl.load(x + index, index < size, INFINITY))
    usable = is_finite(value)
    number = (tl.where(usable, value, 0.0) * tl.load(inverse_width)).to(tl.int32)
    zero = copies + tl.program_id(0) % copy_count * bins - tl.load(first).to(tl.int32)
    # Half of a ReLU's output falls in this one bin.
    tl.atomic_add(zero, tl.sum((usable & (number == 0)).to(tl.int64)), sem="relaxed")
    tl.atomic_add(zero + number, 1, number != 0, sem="relaxed")


# ---- Rounding


@triton.jit
def _rounded(x, qparams, floor, ceiling):
    """Returns the result, its slope in the logarithm of the scale, and where gradients pass."""
    scale, zero_point = tl.load(qparams), tl.load(qparams + 1)
    active = clamp(x, floor, ceiling)
    steps = whole(active * tl.div_rn(tl.zeros_like(scale) + 1.0, scale))
    kept = clamp(steps, tl.load(qparams + 2) - zero_point, tl.load(qparams + 3) - zero_point)
    y, inside = kept * scale, kept == steps
    rounds = tl.broadcast_to(scale, x.shape) != 0
    slope = tl.where(rounds, y - tl.where(inside, active, 0.0), 0.0)
    passes = (inside | ~rounds) & (x > floor) & (x < ceiling)
    return tl.where(rounds, y, active), slope, passes


@triton.jit
def fake_quantize(
    x,
    residual,
    y,
    mask,
    qparams,
    size,
    channels,
    run,
    floor,
    ceiling,
    PER_CHANNEL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    byte = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    bit = tl.arange(0, 8)[None, :]
    index = byte[:, None] * 8 + bit
    if PER_CHANNEL:
        qparams += index // run % channels * 4
    value = _input(x, residual, index, index < size)
    result, _, passes = _rounded(value, qparams, floor, ceiling)
    store(y + index, result, index < size)
    if mask is not None:
        bits = tl.sum((passes & (index < size)).to(tl.int32) << bit, 1)
        tl.store(mask + byte, bits.to(tl.uint8), byte * 8 < size)


@triton.jit
def masked_gradient(dy, mask, dx, size, BLOCK: tl.constexpr):
    byte = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    bit = tl.arange(0, 8)[None, :]
    index = byte[:, None] * 8 + bit
    passes = ((tl.load(mask + byte, byte * 8 < size, 0).to(tl.int32)[:, None] >> bit) & 1) != 0
    gradient = as_float(tl.load(dy + index, index < size, 0))
    store(dx + index, tl.where(passes, gradient, 0.0), index < size)


@triton.jit
def learned_gradient(
    dy,
    x,
    dx,
    qparams,
    sums,
    size,
    run,
    floor,
    ceiling,
    PER_CHANNEL: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Program (c, p) does its share of channel c. Sums of their own keep the result repeatable."""
    channel, part, part_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    total = tl.zeros([BLOCK], tl.float32)
    start = part.to(tl.int64) * BLOCK
    while start < size:
        index = start + tl.arange(0, BLOCK)
        at = _place(index, channel, tl.num_programs(0), run, PER_CHANNEL)
        gradient = as_float(tl.load(dy + at, index < size, 0))
        value = as_float(tl.load(x + at, index < size, 0))
        _, slope, passes = _rounded(value, qparams + 4 * channel, floor, ceiling)
        store(dx + at, tl.where(passes, gradient, 0.0), index < size)
        total += gradient * slope
        start += part_count * BLOCK
    tl.store(sums + channel * part_count + part, tl.sum(total))


@triton.jit
def _token_at(x, smoothing, index, size):
    value = as_float(tl.load(x + index, index < size, 0))
    factor = tl.zeros_like(value) + 1.0
    if smoothing is not None:
        factor = tl.load(smoothing + index, index < size, 1.0)
    return value, factor


@triton.jit
def round_per_token(x, y, smoothing, rounding, size, steps, BLOCK: tl.constexpr):
    """A program does one row."""
    row = tl.program_id(0).to(tl.int64) * size
    low, high = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    poison, start = tl.zeros([BLOCK], tl.float32), row * 0
    while start < size:
        value, factor = _token_at(x + row, smoothing, start + tl.arange(0, BLOCK), size)
        value *= factor
        low, high = tl.minimum(low, value), tl.maximum(high, value)
        poison += value - value  # NaN unless it is finite
        start += BLOCK
    below = -tl.min(low)
    scale = tl.maximum(divide(tl.max(high), steps) + divide(below, steps), SMALLEST)
    scale += tl.sum(poison)
    zero_point = tl.minimum(whole(tl.div_rn(below, scale)), steps)
    inverse, start = tl.div_rn(tl.zeros_like(scale) + 1.0, scale), row * 0
    while start < size:
        index = start + tl.arange(0, BLOCK)
        value, factor = _token_at(x + row, smoothing, index, size)
        rounded = clamp(whole(value * factor * inverse), -zero_point, steps - zero_point) * scale
        result = tl.where(tl.load(rounding) != 0, tl.div_rn(rounded, factor), value)
        store(y + row + index, result, index < size)
        start += BLOCK
