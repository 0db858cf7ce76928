"""Keeps a conv's sums exact in runtimes that pair its weights otherwise than fxq does.

The pair limit holds for weights that are neighbours in `[spatial..., in_channel]` order, as ONNX
Runtime multiplies them. OpenVINO starts again at each tap. With an odd count of channels those are
other pairs, and without VNNI their sums can saturate. A conv with one input to a group has no
limit, since fxq widens its products, as the runtimes do only if it is depthwise. Such convs are
given their input twice, and each weight a zero for its partner.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.nn.quantized.layers import Int8Conv
from fxq.ops.weights import PAIR_LIMIT, as_pairs


def _keeps_to_limit(weight: Tensor) -> bool:
    return bool(as_pairs(weight.int()).sum(2).abs().max() <= PAIR_LIMIT)


def needs_spreading(layer: Int8Conv) -> bool:
    weight = layer.weight_int8
    if weight.size(1) == 1:
        return len(weight) > layer.groups and not _keeps_to_limit(weight)
    # Weights that break fxq's own limit are for runtimes that need none.
    if weight.size(1) % 2 == 0 or not _keeps_to_limit(weight):
        return False
    return not _keeps_to_limit(F.pad(weight.movedim(1, -1), (0, 1)).movedim(-1, 1))


def spread_weight(weight: Tensor) -> Tensor:
    """The even channels are read from the first copy of the input, and the odd from the second."""
    is_even = (torch.arange(weight.size(1)) % 2 == 0).view(-1, *[1] * (weight.dim() - 2))
    return torch.cat([weight * is_even, weight * ~is_even], 1)


def spread_input(layer: Int8Conv, x: Tensor) -> Tensor:
    """Repeats the channels of each group."""
    axis = -1 - len(layer.stride)
    if layer.groups == 1:
        return torch.cat([x, x], axis)
    order = torch.arange(layer.in_channels).view(layer.groups, -1).repeat(1, 2)
    return x.index_select(axis, order.flatten())
