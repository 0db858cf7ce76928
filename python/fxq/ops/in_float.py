"""The float forms of the int8 ops, for a call whose values lie far outside calibration.

Such a value is not quantized where it enters an int8 region. Each op that is then given a float
writes one too, up to the region's end. Like the definitions, this keeps to what TorchScript takes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.ops.definitions import activation_bounds, as_volume, dequantize, in_3d, like_input


def real(x: Tensor, qparams: Tensor | None) -> Tensor:
    """Returns `x` in float32, whether or not it has been quantized."""
    if qparams is None or x.is_floating_point():
        return x.float()
    return dequantize(x, qparams)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(x)
    if activation == "hardswish":
        return F.hardswish(x)
    low, high = activation_bounds(activation)
    return F.gelu(x) if activation == "gelu" else x.clamp(low, high)


def gates(values: Tensor, function: str) -> Tensor:
    if function == "none":
        return values.float()
    return values.float().sigmoid() if function == "sigmoid" else F.hardsigmoid(values.float())


def finish(
    product: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_grid: Tensor | None,
    gain: Tensor | None,
    activation: str,
    rank: int,
) -> Tensor:
    """Does a layer's epilogue in float, on a product with `rank` spatial axes."""
    shape = [-1] + [1] * rank
    y = product * scale.view(shape)
    if bias is not None:
        y = y + bias.view(shape)
    if residual is not None:
        y = y + real(residual, residual_grid)
    if gain is None:
        return activate(y, activation)
    # An equalized channel must meet ReLU6 at its own size.
    return activate(y / gain.view(shape), activation) * gain.view(shape)


def avg_pool(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    divisor = (ceil_mode, count_include_pad, divisor_override)
    if len(kernel_size) == 3:
        return F.avg_pool3d(x, kernel_size, stride, padding, *divisor)
    if len(kernel_size) == 2:
        return F.avg_pool2d(x, kernel_size, stride, padding, *divisor)
    return torch.avg_pool1d(x, kernel_size, stride, padding, ceil_mode, count_include_pad)


def adaptive_avg_pool(x: Tensor, output_size: list[int]) -> Tensor:
    rank = len(output_size)
    y = F.adaptive_avg_pool3d(as_volume(x, rank), in_3d(output_size, 1))  # type: ignore[arg-type]
    return like_input(y, x, rank).float()
