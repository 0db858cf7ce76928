"""What each int8 op means, in plain PyTorch. `convert_fx(debug=True)` runs these.

Each function takes the arguments of the `torch.ops.fxq` op of its name, and that op must equal it
bit for bit. Qparams are a float32 tensor of `[scale, zero_point, quant_min, quant_max]`. If it is
per-channel, each of those has the shape `[channels, 1...]`, and broadcasts against an image.
Integer sums are taken in float64, where they are exact. Other devices run these too, but sum in
float32. The code keeps to what TorchScript accepts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.ops.int4 import by_output, centred_qdata
from fxq.ops.weights import SMALLEST_SCALE, swap_channels


def _summable(x: Tensor) -> Tensor:
    return x.double() if x.device.type == "cpu" else x.float()


def _number(value: float, like: Tensor) -> Tensor:
    """A divisor has to be a tensor on the device, or CUDA multiplies by its reciprocal."""
    return torch.full([], value, dtype=torch.float32, device=like.device)


def _centred(x: Tensor, qparams: Tensor) -> Tensor:
    return x.float() - qparams[1]


def _round_onto(steps: Tensor, qparams: Tensor) -> Tensor:
    steps = torch.where(steps.isnan(), 0.0, steps)
    return (steps.round() + qparams[1]).clamp(qparams[2], qparams[3]).to(torch.uint8)


def activation_bounds(activation: str) -> tuple[float, float]:
    low = -float("inf") if activation == "none" else 0.0
    return low, 6.0 if activation == "relu6" else float("inf")


def quantize(x: Tensor, qparams: Tensor) -> Tensor:
    return _round_onto(x.float() * qparams[0].reciprocal(), qparams)


def dequantize(x: Tensor, qparams: Tensor) -> Tensor:
    return _centred(x, qparams) * qparams[0]


def activate(x: Tensor, qparams: Tensor, activation: str) -> Tensor:
    low, high = activation_bounds(activation)
    return x.clamp(quantize(_number(low, x), qparams), quantize(_number(high, x), qparams))


def is_curve(activation: str) -> bool:
    """Whether an activation is no clamp. A conv applies it before per-channel rounding."""
    return activation in ["silu", "hardswish", "gelu"]


def is_far_out(x: Tensor, bounds: Tensor) -> bool:
    """Whether rounding would spoil `x`. `bounds` is calibration's `[low, high, faintest peak]`.

    It would if a value is not finite, if all are too faint to leave many levels, or if clipping
    would change an item by over a tenth. Chance does that to no more than a few values of an item,
    and takes none past twice the bounds.
    """
    if x.numel() == 0:
        return False
    items = x.detach().float().reshape(x.size(0) if x.dim() > 1 else 1, -1)
    low, high, slack = bounds[0], bounds[1], (bounds[:2].nan_to_num(0.0, 0.0, 0.0).abs() / 8).sum()
    least, most = items.amin(1), items.amax(1)
    peak = most.maximum(-least).max()
    if not bool(peak.isfinite()) or bool((peak > 0) & (peak < bounds[2])):
        return True
    if not bool(((least < low - slack) | (most > high + slack)).any()):
        return False
    excess = items - items.clamp(low, high)
    is_costly = _summable(excess).norm(2, 1) * 10 > _summable(items).norm(2, 1)
    is_common = excess.count_nonzero(1) >= max(8, items.size(1) // 50)
    is_distant = (least < 2 * low - slack) | (most > 2 * high + slack)
    return bool((is_costly & (is_common | is_distant)).any())


def normalized(parts: list[Tensor], gain: Tensor, shift: Tensor) -> Tensor:
    x = torch.cat([part.float().movedim(1, -1) for part in parts], -1).contiguous()
    return (x * gain + shift).movedim(-1, 1)


def quantize_normalized(
    parts: list[Tensor], gain: Tensor, shift: Tensor, qparams: Tensor, activation: str
) -> Tensor:
    return activate(quantize(normalized(parts, gain, shift), qparams), qparams, activation)


def add(
    a: Tensor, a_grid: Tensor, b: Tensor, b_grid: Tensor, qparams: Tensor, activation: str
) -> Tensor:
    steps = _centred(a, a_grid) * (a_grid[0] / qparams[0]) + _centred(b, b_grid) * (
        b_grid[0] / qparams[0]
    )
    return activate(_round_onto(steps, qparams), qparams, activation)


def mul(
    a: Tensor, a_grid: Tensor, b: Tensor, b_grid: Tensor, qparams: Tensor, activation: str
) -> Tensor:
    steps = (_centred(a, a_grid) * _centred(b, b_grid)) * (a_grid[0] * b_grid[0] / qparams[0])
    return activate(_round_onto(steps, qparams), qparams, activation)


def sigmoid(x: Tensor) -> Tensor:
    """A sigmoid within 1e-6 of torch's, whose last bit differs between machines."""
    power = (x * -1.442695).clamp(-100, 100)
    whole = power.round()
    rest, series = (power - whole) * 0.6931472, torch.full_like(x, 1 / 720)
    for term in [1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0]:
        series = series * rest + term
    return (series * whole.exp2() + 1).reciprocal()


def gate(
    x: Tensor, x_qparams: Tensor, values: Tensor, qparams: Tensor, function: str, activation: str
) -> Tensor:
    gates = torch.where(values.isnan(), 0.0, values.float())
    if function == "sigmoid":
        gates = sigmoid(gates)
    elif function == "hardsigmoid":
        gates = (gates + 3).clamp(0, 6) / _number(6.0, x)
    multipliers = (gates * (x_qparams[0] / qparams[0])).clamp(-(2.0**20), 2.0**20)
    return activate(_round_onto(_centred(x, x_qparams) * multipliers, qparams), qparams, activation)


def lookup(x: Tensor, table: Tensor) -> Tensor:
    return table.take(x.long())


def interpolated(x: Tensor, size: list[int], steps: list[float], starts: list[float]) -> Tensor:
    corners, weights = [x.float()], [_number(1.0, x)]
    for axis, count in enumerate(size):
        last = x.size(2 + axis) - 1
        position = (torch.arange(count, dtype=torch.float64) * steps[axis] + starts[axis]).clamp(
            0, last
        )
        before, past = position.long().to(x.device), position.frac().float().to(x.device)
        sides, shares = [before, (before + 1).clamp(max=last)], [1 - past, past]
        numbers = list(range(2 * len(corners)))
        corners = [corners[i // 2].index_select(2 + axis, sides[i % 2]) for i in numbers]
        weights = [weights[i // 2].unsqueeze(-1) * shares[i % 2] for i in numbers]
    total = torch.zeros_like(corners[0])
    for i, corner in enumerate(corners):
        total = total + corner * weights[i]
    return total


def upsample_linear(x: Tensor, size: list[int], steps: list[float], starts: list[float]) -> Tensor:
    return interpolated(x, size, steps, starts).round().clamp(0, 255).to(torch.uint8)


def _finish(
    sums: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_grid: Tensor | None,
    qparams: Tensor | None,
    activation: str,
) -> Tensor:
    """The epilogue, from exact sums to the output. `scale` is x_scale * w_scale, like `bias`."""
    bias = torch.zeros_like(scale) if bias is None else bias.reshape(scale.shape)
    if qparams is None:
        y = sums.float() * scale + bias
        if residual is not None:
            y = y + (
                residual.float() if residual_grid is None else dequantize(residual, residual_grid)
            )
        low, high = activation_bounds(activation)
        return y.clamp(low, high)
    integer_bias = torch.where(bias == 0, 0.0, bias / scale).round()
    total = (sums + _summable(integer_bias)).float()
    if is_curve(activation):
        qdata = _curve(total * scale, activation) * qparams[0].reciprocal() + qparams[1]
        return qdata.round().clamp(qparams[2], qparams[3]).to(torch.uint8)
    steps = total * (scale / qparams[0])
    if residual is not None:
        if residual_grid is None:
            steps = steps + residual.float() * qparams[0].reciprocal()
        else:
            steps = steps + _centred(residual, residual_grid) * (residual_grid[0] / qparams[0])
    return activate(_round_onto(steps, qparams), qparams, activation)


def linear(
    x: Tensor,
    x_qparams: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_grid: Tensor | None,
    qparams: Tensor | None,
    activation: str,
    engine: str,
) -> Tensor:
    sums = F.linear(_summable(_centred(x, x_qparams)), _summable(weight))
    scale = x_qparams[0] * weight_scale
    return _finish(sums, scale, bias, residual, residual_grid, qparams, activation)


def _scale_around(low: Tensor, high: Tensor, steps: Tensor, tiny: float = SMALLEST_SCALE) -> Tensor:
    return (high / steps - low / steps).clamp(min=tiny)


def fitted_qparams(x: Tensor) -> Tensor:
    """Returns the qparams that cover zero and the finite values of `x`."""
    values = F.pad(x.detach().float().nan_to_num(0.0, 0.0, 0.0).flatten(), (0, 1))
    low, steps = values.min(), _number(255.0, x)
    scale = _scale_around(low, values.max(), steps)
    return torch.stack([scale, (-low / scale).round().minimum(steps), steps * 0, steps])


def quantize_per_token(x: Tensor, quant_max: int) -> tuple[Tensor, Tensor]:
    """Quantizes each row on its own. Returns the values less their zero point, and the scales."""
    x, steps = x.float(), _number(float(quant_max), x)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = _scale_around(low, high, steps)
    scale = torch.where(x.isfinite().all(-1, keepdim=True), scale, float("nan"))
    zero_point = (-low / scale).round().clamp(max=quant_max)
    return ((x * scale.reciprocal()).round() + zero_point).clamp(0, quant_max) - zero_point, scale


def dynamic_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    activation: str,
    engine: str,
    quant_max: int,
    smoothing: Tensor | None = None,
) -> Tensor:
    centred, scale = quantize_per_token(
        x if smoothing is None else x.float() * smoothing, quant_max
    )
    y = F.linear(_summable(centred), _summable(weight)).float() * (weight_scale * scale)
    return _with_bias(y, bias, activation)


def _polynomial(x: Tensor, terms: list[float]) -> Tensor:
    total = torch.full_like(x, terms[0])
    for term in terms[1:]:
        total = total * x + term
    return total


def gelu(x: Tensor) -> Tensor:
    """A GELU within 1e-6 of the true one, absolute or relative. torch's differs by machine."""
    near = x.clamp(-5.5, 5.5)
    square = near * near
    terms = [1.11910765e-10, -2.2320839e-8, 3.3265633e-6, 1.7665046e-4, 4.546372e-3, 3.6492057e-2]
    above = _polynomial(square, terms) * square + 0.398942
    below = _polynomial(square, [6.4588916e-5, 1.8651655e-3, 2.9424222e-2, 0.25813523, 1.0])
    return x.clamp(min=-5.5) * (near * above / below + 0.5)


def silu(x: Tensor) -> Tensor:
    """A SiLU within 0.0015 of the true one, and within 0.15% of `x`."""
    power = _polynomial(x.abs(), [0.009943237, 0.12242493, 1.0])
    for _ in range(3):
        power = power * power
    return x.clamp(min=0) - x.abs() / (power + 1.0)


def _curve(x: Tensor, activation: str) -> Tensor:
    if activation == "hardswish":
        return x * (x * 0.16666667 + 0.5).clamp(0, 1)
    return silu(x) if activation == "silu" else gelu(x)


def _with_bias(y: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    y = y if bias is None else y + bias
    low, high = activation_bounds(activation)
    return gelu(y) if activation == "gelu" else y.clamp(low, high)


def _int16_per_token(x: Tensor, limit: int = 32767) -> tuple[Tensor, Tensor]:
    """Quantizes each row to symmetric int16. Returns the values as floats, and the scales."""
    x, steps = x.float(), _number(float(limit), x)
    scale = _scale_around(torch.zeros_like(steps), x.abs().amax(-1, keepdim=True), steps)
    scale = torch.where(x.isfinite().all(-1, keepdim=True), scale, float("nan"))
    return _summable((x * scale.reciprocal()).round().clamp(-limit, limit)), scale


def weight_only_8(
    x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    qdata, scale = _int16_per_token(x)
    y = F.linear(qdata, _summable(weight)).float() * weight_scale
    return _with_bias(y * scale, bias, activation)


def weight_only_4(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None,
    shape: list[int],
    group_size: int,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    if weight_zero_point is None:
        weight_zero_point = torch.full_like(weight_scale, 8, dtype=torch.uint8)
    qdata, scale = _int16_per_token(x)
    centred = centred_qdata(by_output(weight, shape[0]), by_output(weight_zero_point, shape[0]))
    scales = by_output(weight_scale, shape[0]).float()
    if x.device.type != "cpu":  # one product, since a launch for each group would cost far more
        y = F.linear(qdata, (centred * scales.unsqueeze(2)).flatten(1)[:, : shape[1]])
        return _with_bias(y * scale, bias, activation)
    y = torch.zeros(list(x.shape[:-1]) + shape[:1], dtype=torch.float32)
    for group, part in enumerate(qdata.split(group_size, -1)):
        sums = F.linear(part, centred[:, group, : part.size(-1)].double())
        y = y + sums.float() * scales[:, group]
    return _with_bias(y * scale, bias, activation)


def embedding(ids: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """Looks up and dequantizes rows. It only moves bytes, so there is no native op."""
    return F.embedding(ids, weight) * F.embedding(ids, weight_scale.unsqueeze(1))


def pad_order(padding: list[int]) -> list[int]:
    """Reorders padding from before and after each axis to `F.pad`'s, with the last axis first."""
    count = len(padding)
    return [padding[count - 2 - i // 2 * 2 + i % 2] for i in range(count)]


def convolved(
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    transposed: bool,
) -> Tensor:
    rank = weight.dim() - 2
    batched = x.dim() == rank + 2
    image, zeros = x if batched else x.unsqueeze(0), [0] * rank
    image = image if transposed else F.pad(image, pad_order(padding))
    kernel = (swap_channels(weight, groups) if transposed else weight).to(x.dtype)
    sums = torch.convolution(
        image, kernel, None, stride, zeros, dilation, transposed, zeros, groups
    )
    if transposed:
        sums = F.pad(sums, [-amount for amount in pad_order(padding)])
    return sums if batched else sums[0]


def input_scales(x_qparams: Tensor, outputs: int) -> Tensor:
    """The scale of what each output reads. Only a depthwise conv has more than one."""
    scales = x_qparams[0].reshape(-1)
    return scales.repeat_interleave(outputs // len(scales))


def conv(
    x: Tensor,
    x_qparams: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_grid: Tensor | None,
    qparams: Tensor | None,
    activation: str,
    engine: str,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    channels_last: bool,
    transposed: bool = False,
) -> Tensor:
    """A conv, or with `transposed` the op `conv_transpose`, whose padding is cut off its result."""
    rank, centred = weight.dim() - 2, _summable(_centred(x, x_qparams))
    sums = convolved(centred, weight, stride, padding, dilation, groups, transposed)
    scale = (input_scales(x_qparams, len(weight)) * weight_scale).reshape([-1] + [1] * rank)
    y = _finish(sums, scale, bias, residual, residual_grid, qparams, activation)
    if not channels_last:
        return y.contiguous()
    return y.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1)


def as_volume(x: Tensor, rank: int) -> Tensor:
    """Reshapes `x` so that any pooling is three-dimensional pooling of single-channel images."""
    return _summable(x).reshape([-1, 1] + [1] * (3 - rank) + list(x.shape[-rank:]))


def like_input(volume: Tensor, x: Tensor, rank: int) -> Tensor:
    return volume.reshape(list(x.shape[:-rank]) + list(volume.shape[-rank:]))


def in_3d(values: list[int], fill: int) -> list[int]:
    return [fill] * (3 - len(values)) + values


def max_pool(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    """Max pooling, of quantized values or of floats."""
    rank = len(kernel_size)
    window = (in_3d(kernel_size, 1), in_3d(stride, 1), in_3d(padding, 0), in_3d(dilation, 1))
    y = like_input(torch.max_pool3d(as_volume(x, rank), *window, ceil_mode), x, rank)
    # A dilated window can miss the image altogether, which float reports as -inf.
    return (y if x.is_floating_point() else y.clamp(min=0)).to(x.dtype)


def adaptive_max_pool(x: Tensor, output_size: list[int]) -> Tensor:
    """Adaptive max pooling, of quantized values or of floats."""
    rank = len(output_size)
    y = F.adaptive_max_pool3d(as_volume(x, rank), in_3d(output_size, 1))
    return like_input(y, x, rank).to(x.dtype)


def _average(sums: Tensor, divisors: Tensor, x_qparams: Tensor, qparams: Tensor) -> Tensor:
    return _round_onto(
        sums.float() * ((x_qparams[0] / qparams[0]) / divisors.to(sums.device, torch.float32)),
        qparams,
    )


def _window_sums(x: Tensor, dim: int, starts: Tensor, ends: Tensor) -> Tensor:
    totals = F.pad(x.movedim(dim, -1).cumsum(-1), [1, 0])
    starts, ends = starts.to(x.device), ends.to(x.device)
    return (totals.index_select(-1, ends) - totals.index_select(-1, starts)).movedim(-1, dim)


def avg_pool(
    x: Tensor,
    x_qparams: Tensor,
    qparams: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    sums, divisors = _centred(x, x_qparams).long(), torch.tensor(1)
    for axis in range(len(kernel_size)):
        dim = axis - len(kernel_size)
        size, step, pad = x.size(dim), stride[axis], padding[axis]
        last = size + pad - kernel_size[axis]
        starts = torch.arange(
            -pad, (min(last + step - 1, size - 1) if ceil_mode else last) + 1, step
        )
        ends = (starts + kernel_size[axis]).clamp(max=size + pad)
        first, stop = starts.clamp(min=0), ends.clamp(max=size)
        sums = _window_sums(sums, dim, first, stop)
        divisors = divisors.unsqueeze(-1) * (ends - starts if count_include_pad else stop - first)
    if divisor_override is not None:
        divisors = torch.tensor(divisor_override)
    return _average(sums, divisors, x_qparams, qparams)


def adaptive_avg_pool(
    x: Tensor, x_qparams: Tensor, qparams: Tensor, output_size: list[int]
) -> Tensor:
    sums, divisors = _centred(x, x_qparams).long(), torch.tensor(1)
    for axis, count in enumerate(output_size):
        dim = axis - len(output_size)
        starts = torch.arange(count) * x.size(dim) // count
        ends = (torch.arange(1, count + 1) * x.size(dim) + count - 1) // count
        sums = _window_sums(sums, dim, starts, ends)
        divisors = divisors.unsqueeze(-1) * (ends - starts)
    return _average(sums, divisors, x_qparams, qparams)
