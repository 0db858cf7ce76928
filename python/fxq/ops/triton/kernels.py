"""The kernels. Tensors are dense, and are read in memory order, in which the channel changes every
`run` elements. A pointer that is None, like a capitalised argument, selects a variant at compile
time. Divisions are the exact kind, so that results equal the CPU's.

Triton reads a kernel's annotations as its signature, so only compile-time arguments have them.
"""

import triton
import triton.language as tl

INFINITY = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
SMALLEST = tl.constexpr(1.1754943508222875e-38)
NO_FRACTION = tl.constexpr(12582912.0)  # adding 1.5 * 2^23 rounds half to even


@triton.jit
def _is_finite(x):
    return tl.abs(x) < INFINITY


@triton.jit
def _clamp(x, low, high):
    """Clamps, and lets NaN through."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def _whole(x):
    return (x + NO_FRACTION) - NO_FRACTION


@triton.jit
def _as_float(x):
    if x.dtype == tl.bfloat16:  # by hand, because Triton's interpreter flushes denormals
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:  # noqa: RET505  (Triton compiles what follows a return)
        return x.to(tl.float32)


@triton.jit
def _store(to, value, present):
    if to.dtype.element_ty == tl.bfloat16:
        # By hand, because Triton's interpreter truncates where a GPU rounds.
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        tl.store(to, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), present)
    else:
        tl.store(to, value.to(to.dtype.element_ty), present)


@triton.jit
def _place(index, channel, channels, run, PER_CHANNEL: tl.constexpr):
    """Where in memory the element with this index within its channel lies."""
    if PER_CHANNEL:
        return (index // run * channels + channel) * run + index % run
    return index


# ---- Ranges


@triton.jit
def measure(x, parts, size, run, PER_CHANNEL: tl.constexpr, BLOCK: tl.constexpr):
    """Program (c, p) writes the low, high and skipped count of its share of channel c."""
    channel, part, part_count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    low, high = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], -INFINITY, tl.float32)
    skipped = tl.zeros([BLOCK], tl.float32)
    start = part.to(tl.int64) * BLOCK
    while start < size:
        index = start + tl.arange(0, BLOCK)
        at = _place(index, channel, tl.num_programs(0), run, PER_CHANNEL)
        value = _as_float(tl.load(x + at, index < size, 0))
        usable = _is_finite(value) & (index < size)
        low = tl.minimum(low, tl.where(usable, value, INFINITY))
        high = tl.maximum(high, tl.where(usable, value, -INFINITY))
        skipped += tl.where(_is_finite(value), 0.0, 1.0)
        start += part_count * BLOCK
    own = parts + (channel * part_count + part) * 3
    tl.store(own, tl.min(low))
    tl.store(own + 1, tl.max(high))
    tl.store(own + 2, tl.sum(skipped))


@triton.jit
def _current_range(min_val, max_val, seen):
    low, high = tl.load(min_val), tl.load(max_val)
    known = low <= high
    if seen is not None:
        share = tl.load(seen)
        low, high = tl.div_rn(low, share), tl.div_rn(high, share)
        known = (low <= high) & (share > 0)
    return tl.where(known, low, INFINITY), tl.where(known, high, -INFINITY)


@triton.jit
def _write_qparams(
    qparams, low, high, rounding, ratio, first, last, least, SYMMETRIC: tl.constexpr
):
    used = (low <= high) & (tl.load(rounding) != 0)
    low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
    zero_point = tl.floor((first + last + 1) * 0.5)
    if SYMMETRIC:
        scale = tl.div_rn(tl.maximum(-low, high), tl.maximum(last - zero_point, 1.0))
    else:
        scale = tl.div_rn(high * 0.5 - low * 0.5, (last - first) * 0.5)
    scale = tl.where(scale > 0, _clamp(scale, least, LARGEST), 1.0)
    if not SYMMETRIC:
        zero_point = _clamp(_whole(first - tl.div_rn(low, scale)), first, last)
    if ratio is not None:
        scale = _clamp(scale * tl.load(ratio + tl.program_id(0)), least, LARGEST)
    tl.store(qparams, tl.where(used, scale, 0.0))
    tl.store(qparams + 1, zero_point)
    tl.store(qparams + 2, first)
    tl.store(qparams + 3, last)


@triton.jit
def update(
    parts,
    part_count,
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
    SYMMETRIC: tl.constexpr,
    MOST_PARTS: tl.constexpr,
):
    """Program c takes channel c's `parts` into its range, and then writes its `qparams`."""
    channel = tl.program_id(0)
    min_val, max_val = min_val + channel, max_val + channel
    if seen is not None:
        seen += channel
    low, high = _current_range(min_val, max_val, seen)
    if parts is not None:
        part = tl.arange(0, MOST_PARTS)
        own, present = parts + (channel * part_count + part) * 3, part < part_count
        if observing is not None:
            present = tl.where(present, tl.load(observing), 0.0) != 0
        found_low = tl.min(tl.load(own, present, INFINITY))
        found_high = tl.max(tl.load(own + 1, present, -INFINITY))
        tl.atomic_add(skipped, tl.sum(tl.load(own + 2, present, 0.0).to(tl.int64)))
        counts = found_low <= found_high
        found_low = _clamp(found_low, floor, ceiling)
        found_high = _clamp(found_high, floor, ceiling)
        new_low, new_high = tl.minimum(low, found_low), tl.maximum(high, found_high)
        if rate is not None:
            new_low = tl.where(low <= high, low + (rate * found_low - rate * low), new_low)
            new_high = tl.where(low <= high, high + (rate * found_high - rate * high), new_high)
        # Every thread reads the state, and only one writes it.
        tl.debug_barrier()
        tl.store(min_val, new_low, counts)
        tl.store(max_val, new_high, counts)
        if seen is not None:
            tl.store(seen, 1.0, counts)
        low, high = tl.where(counts, new_low, low), tl.where(counts, new_high, high)
    if qparams is not None:
        _write_qparams(
            qparams + 4 * channel, low, high, rounding, ratio, first, last, least, SYMMETRIC
        )


@triton.jit
def count_values(x, size, inverse_width, first, copies, copy_count, bins, BLOCK: tl.constexpr):
    """Fills a histogram. Programs share several copies of it, so fewer wait on one address."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = _as_float(tl.load(x + index, index < size, INFINITY))
    usable = _is_finite(value)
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
    active = _clamp(x, floor, ceiling)
    steps = _whole(active * tl.div_rn(tl.zeros_like(scale) + 1.0, scale))
    kept = _clamp(steps, tl.load(qparams + 2) - zero_point, tl.load(qparams + 3) - zero_point)
    y, inside = kept * scale, kept == steps
    rounds = tl.broadcast_to(scale, x.shape) != 0
    slope = tl.where(rounds, y - tl.where(inside, active, 0.0), 0.0)
    passes = (inside | ~rounds) & (x > floor) & (x < ceiling)
    return tl.where(rounds, y, active), slope, passes


@triton.jit
def fake_quantize(
    x,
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
    value = _as_float(tl.load(x + index, index < size, 0))
    result, _, passes = _rounded(value, qparams, floor, ceiling)
    _store(y + index, result, index < size)
    if mask is not None:
        bits = tl.sum((passes & (index < size)).to(tl.int32) << bit, 1)
        tl.store(mask + byte, bits.to(tl.uint8), byte * 8 < size)


@triton.jit
def masked_gradient(dy, mask, dx, size, BLOCK: tl.constexpr):
    byte = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    bit = tl.arange(0, 8)[None, :]
    index = byte[:, None] * 8 + bit
    passes = ((tl.load(mask + byte, byte * 8 < size, 0).to(tl.int32)[:, None] >> bit) & 1) != 0
    gradient = _as_float(tl.load(dy + index, index < size, 0))
    _store(dx + index, tl.where(passes, gradient, 0.0), index < size)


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
        gradient = _as_float(tl.load(dy + at, index < size, 0))
        value = _as_float(tl.load(x + at, index < size, 0))
        _, slope, passes = _rounded(value, qparams + 4 * channel, floor, ceiling)
        _store(dx + at, tl.where(passes, gradient, 0.0), index < size)
        total += gradient * slope
        start += part_count * BLOCK
    tl.store(sums + channel * part_count + part, tl.sum(total))


# ---- Weights


@triton.jit
def _weight_at(row, position, size, inputs):
    """Loads a weight by its place in [tap, input] order, from a row stored as [input, tap]."""
    at = position % inputs * (size // inputs) + position // inputs
    return _as_float(tl.load(row + at, position < size, INFINITY))


@triton.jit
def _finite_size(x):
    return tl.where(_is_finite(x), tl.abs(x), 0.0)


@triton.jit
def weight_qparams(
    weight,
    gain,
    scale,
    ratio,
    ratio_stride,
    rounding,
    shared,
    qparams,
    folded,
    size,
    inputs,
    limit,
    pair_mean_limit,
    least,
    BLOCK: tl.constexpr,
):
    """Program c does row c. Its folded scale is at least `shared`, if that is given."""
    channel = tl.program_id(0)
    row = weight + channel.to(tl.int64) * size
    peaks, means = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = channel * 0
    while start < size:
        position = start + 2 * tl.arange(0, BLOCK)
        a, b = _weight_at(row, position, size, inputs), _weight_at(row, position + 1, size, inputs)
        peaks = tl.maximum(peaks, tl.maximum(_finite_size(a), _finite_size(b)))
        means = tl.maximum(means, _finite_size(a * 0.5 + b * 0.5))
        start += 2 * BLOCK
    peak = tl.max(peaks)
    if scale is None:
        own = tl.div_rn(peak, limit)
    else:
        own = tl.where(peak > 0, tl.load(scale + channel), 0.0)
    if ratio is not None:
        own *= tl.load(ratio + channel * ratio_stride)
    if pair_mean_limit is not None:
        own = tl.maximum(own, tl.div_rn(tl.max(means), pair_mean_limit))
    own = _clamp(own, SMALLEST, LARGEST)
    factor = tl.zeros_like(own) + 1.0
    if gain is not None:
        factor = tl.abs(tl.load(gain + channel))
    chosen = tl.maximum(own * factor, least)
    if shared is not None:
        chosen = tl.maximum(chosen, tl.load(shared))
    raised = (chosen > own * factor) & (factor > 0)
    step = tl.where(raised, tl.minimum(tl.div_rn(chosen, factor), LARGEST), own)
    tl.store(folded + channel, chosen)
    tl.store(qparams + 4 * channel, tl.where(tl.load(rounding) != 0, step, 0.0))
    tl.store(qparams + 4 * channel + 1, 0.0)
    tl.store(qparams + 4 * channel + 2, -limit)
    tl.store(qparams + 4 * channel + 3, limit)


@triton.jit
def round_in_turn(
    targets,
    weight,
    step,
    low,
    high,
    feedback,
    steps,
    errors,
    inputs,
    outputs,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    """A program holds the targets of a few outputs in registers, for the whole tile."""
    parts = tl.cdiv(outputs, OUTPUTS)
    block = (tl.program_id(0) // parts).to(tl.int64)
    rows = tl.arange(0, INPUTS)
    columns = tl.program_id(0) % parts * OUTPUTS + tl.arange(0, OUTPUTS)
    first, present = block * inputs * outputs + columns, columns < outputs
    places = first[None, :] + rows[:, None].to(tl.int64) * outputs
    tile = tl.load(targets + places, (rows < inputs)[:, None] & present[None, :], 0.0)
    at, pushes = first, feedback + (block * inputs + rows) * inputs
    for i in range(inputs):
        size = tl.load(step + at, present, 1.0)
        wanted = tl.div_rn(tl.sum(tl.where(rows[:, None] == i, tile, 0.0), 0), size)
        wanted = tl.where(wanted == wanted, wanted, 0.0)
        least, most = tl.load(low + at, present, 0.0), tl.load(high + at, present, 0.0)
        rounded = _whole(_clamp(wanted, least, most))
        error = tl.load(weight + at, present, 0.0) - rounded * size
        tl.store(steps + at, rounded, present)
        tl.store(errors + at, error, present)
        tile += error[None, :] * tl.load(pushes + i, rows < inputs, 0.0)[:, None]
        at += outputs
