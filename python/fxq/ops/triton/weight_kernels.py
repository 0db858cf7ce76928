"""The kernels that round weights. See `kernels` for the conventions."""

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


@triton.jit
def _finite(x):
    return tl.where(is_finite(x), x, 0.0)


@triton.jit
def _weight_at(row, factors, position, size, inputs, input_stride, tap_stride):
    """A weight by its place in [tap, input] order: its offset, its value and its smoothing."""
    at = position % inputs * input_stride + position // inputs * tap_stride
    value = as_float(tl.load(row + at, position < size, INFINITY))
    factor = tl.zeros_like(value) + 1.0
    if factors is not None:
        # Triton 3.9's interpreter takes no mask that has a scalar comparison in it.
        given = tl.where(factors.to(tl.int64) != 0, size, 0)
        factor = tl.load(factors + position % inputs, position < given, 1.0)
    return at, value, factor


@triton.jit
def _peaks(row, factors, size, inputs, input_stride, tap_stride, BLOCK: tl.constexpr):
    """The largest finite weight of a row, and the largest mean of a pair."""
    peaks, means = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = tl.program_id(0).to(tl.int64) * 0
    while start < size:
        position = start + 2 * tl.arange(0, BLOCK)
        _, a, by_a = _weight_at(row, factors, position, size, inputs, input_stride, tap_stride)
        _, b, by_b = _weight_at(row, factors, position + 1, size, inputs, input_stride, tap_stride)
        a, b = tl.div_rn(a, by_a), tl.div_rn(b, by_b)
        peaks = tl.maximum(peaks, tl.maximum(tl.abs(_finite(a)), tl.abs(_finite(b))))
        means = tl.maximum(means, tl.abs(_finite(a * 0.5 + b * 0.5)))
        start += 2 * BLOCK
    return tl.max(peaks), tl.max(means)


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
    peak, mean = _peaks(row, None, size, inputs, size // inputs, 1, BLOCK)
    if scale is None:
        own = tl.div_rn(peak, limit)
    else:
        own = tl.where(peak > 0, tl.load(scale + channel), 0.0)
    if ratio is not None:
        own *= tl.load(ratio + channel * ratio_stride)
    if pair_mean_limit is not None:
        own = tl.maximum(own, tl.div_rn(mean, pair_mean_limit))
    own = clamp(own, SMALLEST, LARGEST)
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


# ---- Many weights in one launch. `table` has a column for each, in which a tensor is its address,
# or zero. A program does one output. `like` is only there for its type.


@triton.jit
def _own_column(table, count, WEIGHTS: tl.constexpr):
    """This program's column, and the number of its output."""
    numbers = tl.arange(0, WEIGHTS)
    firsts = tl.load(table + numbers, numbers < count, 1 << 40)
    column = table + (tl.sum((firsts <= tl.program_id(0)).to(tl.int32)) - 1)
    return column, tl.program_id(0) - tl.load(column)


@triton.jit
def _floats_at(field):
    return tl.load(field).to(tl.pointer_type(tl.float32))


@triton.jit
def _own_row(column, count, output, like):
    """Where its weights, its results and its smoothing begin."""
    outputs, inputs = tl.load(column + 7 * count), tl.load(column + 8 * count)
    at = output // outputs * tl.load(column + 10 * count)
    at += output % outputs * tl.load(column + 11 * count)
    smoothing = tl.load(column + 6 * count)
    first = tl.where(smoothing != 0, output // tl.load(column + 14 * count) * inputs, 0)
    return (
        tl.load(column + count).to(like.dtype) + at,
        tl.load(column + 2 * count).to(like.dtype) + at,
        smoothing.to(tl.pointer_type(tl.float32)) + first,
    )


@triton.jit(do_not_specialize=["count"])
def round_rows(table, count, like, pair_mean_limit, WEIGHTS: tl.constexpr, BLOCK: tl.constexpr):
    column, output = _own_column(table, count, WEIGHTS)
    x, y, factors = _own_row(column, count, output, like)
    is_on, held = tl.load(_floats_at(column + 3 * count)) != 0, _floats_at(column + 4 * count)
    inputs, limit = tl.load(column + 8 * count), tl.load(column + 15 * count).to(tl.float32)
    size = inputs * tl.load(column + 9 * count)
    input_stride, tap_stride = tl.load(column + 12 * count), tl.load(column + 13 * count)
    peak, mean = _peaks(x, factors, size, inputs, input_stride, tap_stride, BLOCK)
    is_held = (held.to(tl.int64) != 0) & (peak > 0)
    step = tl.where(is_held, tl.load(held + output, is_held, 0.0), tl.div_rn(peak, limit))
    mean = tl.where(tl.load(column + 16 * count) != 0, mean, 0.0)
    step = clamp(tl.maximum(step, divide(mean, pair_mean_limit)), SMALLEST, LARGEST)
    inverse = tl.div_rn(tl.zeros_like(step) + 1.0, step)
    start = output * 0
    while start < size:
        position = start + tl.arange(0, BLOCK)
        at, value, factor = _weight_at(x, factors, position, size, inputs, input_stride, tap_stride)
        rounded = clamp(whole(tl.div_rn(value, factor) * inverse), -limit, limit) * step * factor
        store(y + at, tl.where(is_on, rounded, value), position < size)
        start += BLOCK


@triton.jit
def _covering(groups, is_symmetric):
    """Each group's scale and zero point."""
    below = tl.maximum(tl.max(-groups, 1), 0.0)
    above = tl.maximum(tl.max(groups, 1), 0.0)
    step = divide(above, 15.0) + divide(below, 15.0)
    step = tl.where(is_symmetric, tl.maximum(below, above) * (1 / 7.5), step)
    scale = as_float(narrowed(tl.maximum(step, SMALLEST), tl.bfloat16))
    return scale, tl.where(is_symmetric, 8.0, tl.minimum(whole(tl.div_rn(below, scale)), 15.0))


@triton.jit(do_not_specialize=["count"])
def round_groups(
    table,
    count,
    like,
    WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
):
    column, output = _own_column(table, count, WEIGHTS)
    x, y, factors = _own_row(column, count, output, like)
    is_on, is_symmetric = tl.load(_floats_at(column + 3 * count)) != 0, tl.load(column + 17 * count)
    scales, zero_points = _floats_at(column + 4 * count), _floats_at(column + 5 * count)
    inputs, stride = tl.load(column + 8 * count), tl.load(column + 12 * count)
    groups = tl.cdiv(inputs, SIZE)
    held_groups = tl.where(scales.to(tl.int64) != 0, groups, 0)
    within, first = tl.arange(0, PADDED_SIZE)[None, :], output * 0
    while first < groups:
        group = first + tl.arange(0, GROUPS)
        position = tl.where(within < SIZE, group[:, None] * SIZE + within, inputs)
        at, value, factor = _weight_at(x, factors, position, inputs, inputs, stride, 0)
        smoothed = tl.div_rn(value, factor)
        scale, zero = _covering(_finite(smoothed), is_symmetric != 0)
        own, is_given = output * groups + group, group < held_groups
        scale = tl.where(is_given, tl.load(scales + own, is_given, 0.0), scale)[:, None]
        zero = tl.where(is_given, tl.load(zero_points + own, is_given, 0.0), zero)[:, None]
        rounded = clamp(whole(divide(smoothed, scale)), -zero, 15.0 - zero) * scale * factor
        store(y + at, tl.where(is_on, rounded, value), position < inputs)
        first += GROUPS


# ---- GPTQ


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
    i = tl.program_id(0) * 0
    while i < inputs:
        size = tl.load(step + at, present, 1.0)
        wanted = tl.div_rn(tl.sum(tl.where(rows[:, None] == i, tile, 0.0), 0), size)
        wanted = tl.where(wanted == wanted, wanted, 0.0)
        least, most = tl.load(low + at, present, 0.0), tl.load(high + at, present, 0.0)
        rounded = whole(clamp(wanted, least, most))
        error = tl.load(weight + at, present, 0.0) - rounded * size
        tl.store(steps + at, rounded, present)
        tl.store(errors + at, error, present)
        tile += error[None, :] * tl.load(pushes + i, rows < inputs, 0.0)[:, None]
        at += outputs
        i += 1
