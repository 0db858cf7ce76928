"""GPTQ's inner loop, over one tile of inputs."""

import torch
from torch import Tensor

TILE = 128  # the most inputs in one


def round_in_turn(
    targets: Tensor, weight: Tensor, step: Tensor, low: Tensor, high: Tensor, feedback: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds `[blocks, inputs, outputs]`, and returns the steps from zero and the errors.

    `targets` are the weights, corrected for earlier tiles. Input `i` then takes
    `feedback[:, i, j]` of the error of each earlier input `j`.
    """
    steps, errors = [], []
    for i in range(targets.size(1)):
        wanted = targets[:, i] / step[:, i]
        steps.append(wanted.where(wanted == wanted, 0).clamp(low[:, i], high[:, i]).round())
        errors.append(weight[:, i] - steps[i] * step[:, i])
        targets = targets + errors[i].unsqueeze(1) * feedback[:, :, i, None]
    return torch.stack(steps, 1), torch.stack(errors, 1)
