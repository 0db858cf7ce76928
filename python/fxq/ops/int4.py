"""The int4 layout: weights in groups of inputs, packed two to a byte as the kernels read them.

| Tensor | dtype | Shape |
|---|---|---|
| values | uint8 | `[panels, inputs / 8, 16, 4]` |
| scales | bfloat16 | `[panels, groups, 16]` |
| zero points | uint8 | `[panels, groups, 16]` |

A panel is 16 outputs. The four bytes hold inputs 0 2, 4 6, 1 3 and 5 7, the first of each pair in
the low bits. Zeros fill up the last panel and the last group.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL, WORD, LARGEST_GROUP = 16, 8, 4096


def by_panel(rows: Tensor) -> Tensor:
    filled = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, -len(rows) % PANEL))
    return filled.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def pack(qdata: Tensor) -> Tensor:
    """Packs values from 0 to 15, of shape `[outputs, groups, group size]`."""
    pairs = qdata.to(torch.uint8).view(len(qdata), -1, 2, 2, 2)
    return by_panel((pairs[:, :, :, 0] | pairs[:, :, :, 1] << 4).transpose(2, 3).flatten(2))


def by_output(panels: Tensor, outputs: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:outputs]


def centred_qdata(packed: Tensor, zero_point: Tensor) -> Tensor:
    """Unpacks rows to int8 `[rows, groups, group size]`, less their zero points."""
    pairs = packed.unflatten(2, (2, 2)).transpose(2, 3)
    qdata = (
        torch.stack([pairs & 15, pairs >> 4], 3).flatten(1).unflatten(1, (zero_point.size(1), -1))
    )
    return qdata.to(torch.int8) - (zero_point & 15).to(torch.int8).unsqueeze(2)


def dequantize_rows(
    packed: Tensor, scale: Tensor, zero_point: Tensor, rows: Tensor, inputs: int
) -> Tensor:
    """The float32 weights of these outputs."""
    panel, lane = rows // packed.size(2), rows % packed.size(2)
    centred = centred_qdata(packed[panel, :, lane], zero_point[panel, :, lane])
    return (centred * scale[panel, :, lane].float().unsqueeze(2)).flatten(1)[:, :inputs]
