"""4-bit weights: rounded in groups of inputs, and packed two to a byte as the kernels read them.

| Tensor | dtype | Shape |
|---|---|---|
| codes | uint8 | `[panels, inputs / 8, 16, 4]` |
| scales | bfloat16 | `[panels, groups, 16]` |
| zero points | uint8 | `[panels, groups, 16]` |

A panel is 16 outputs. The four bytes hold inputs 0 2, 4 6, 1 3 and 5 7, the first of each pair in
the low bits. Zeros fill up the last panel and the last group.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.ops.weights import SMALLEST_SCALE

PANEL, WORD, LARGEST_GROUP = 16, 8, 4096


def _by_panel(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def quantize_groups(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, scales and zero points of `[outputs, inputs]`. Zero stays exact."""
    filled = F.pad(weight.float(), (0, -weight.size(1) % group_size, 0, -len(weight) % PANEL))
    groups = filled.unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scale = (high / 15 - low / 15).clamp(min=SMALLEST_SCALE).bfloat16()
    zero_point = (-low / scale).round().clamp(max=15)
    codes = (groups / scale.float()).round_().add_(zero_point).clamp_(0, 15).to(torch.uint8)
    pairs = codes.view(len(codes), -1, 2, 2, 2)
    packed = (pairs[:, :, :, 0] | pairs[:, :, :, 1] << 4).transpose(2, 3).flatten(2)
    return _by_panel(packed), _by_panel(scale[..., 0]), _by_panel(zero_point[..., 0].byte())


def by_output(panels: Tensor, outputs: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:outputs]


def centred_codes(packed: Tensor, zero_point: Tensor) -> Tensor:
    """int8 `[rows, groups, group size]`, from rows of codes and zero points."""
    pairs = packed.unflatten(2, (2, 2)).transpose(2, 3)
    codes = (
        torch.stack([pairs & 15, pairs >> 4], 3).flatten(1).unflatten(1, (zero_point.size(1), -1))
    )
    return codes.to(torch.int8) - (zero_point & 15).to(torch.int8).unsqueeze(2)


def dequantize_rows(
    packed: Tensor, scale: Tensor, zero_point: Tensor, rows: Tensor, inputs: int
) -> Tensor:
    """The float32 weights of these outputs."""
    panel, lane = rows // packed.size(2), rows % packed.size(2)
    centred = centred_codes(packed[panel, :, lane], zero_point[panel, :, lane])
    return (centred * scale[panel, :, lane].float().unsqueeze(2)).flatten(1)[:, :inputs]
