"""The definition of `torch.ops.fxq.recurrent`: one LSTM or GRU layer, in one direction."""

import torch
from torch import Tensor

from fxq.ops import definitions
from fxq.ops.definitions import sigmoid


def tanh(x: Tensor) -> Tensor:
    return sigmoid(x * 2) * 2 - 1


def _gates(x: Tensor, count: int) -> list[Tensor]:
    """Not `chunk` or `split`, which fail on torch's lazy device."""
    return [x.unflatten(1, (count, -1))[:, i] for i in range(count)]


def _product(
    x: Tensor, tensors: list[Tensor | None], outputs: int, quant_max: int, group_size: int
) -> Tensor:
    weight, scale, zero_point, bias = tensors
    assert weight is not None and scale is not None
    if quant_max > 0:
        return definitions.dynamic_linear(x, weight, scale, bias, "none", "", quant_max)
    if group_size == 0:
        return definitions.weight_only_8(x, weight, scale, bias, "none")
    shape = [outputs, x.size(1)]
    return definitions.weight_only_4(x, weight, scale, zero_point, shape, group_size, bias, "none")


def recurrent(
    driven: Tensor,
    counts: list[int],
    h: Tensor,
    c: Tensor | None,
    reverse: bool,
    weights: list[Tensor | None],
    quant_max: int,
    group_size: int,
    engine: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs a layer over time, and returns the output, `h` and `c`. Without a `c` it is a GRU.

    `driven` is the input's share of the gates: each step's sequences in turn, with `counts` of them
    still running. `weights` has the integers, scales, zero points and bias for `h`, then those of
    any projection. A `quant_max` of zero stands for weight-only.
    """
    steps, h, start = [driven for _ in counts], h.clone(), 0
    for at, count in enumerate(counts):
        steps[at], start = driven[start : start + count], start + count
    outputs, cell = list(steps), h if c is None else c.clone()
    for step in range(len(counts)):
        at = len(counts) - 1 - step if reverse else step
        given, count = steps[at], counts[at]
        own = _product(h[:count], weights[:4], driven.size(1), quant_max, group_size)
        if c is None:
            a, b = _gates(given, 3), _gates(own, 3)
            fresh = tanh(a[2] + sigmoid(a[0] + b[0]) * b[2])
            y = fresh + sigmoid(a[1] + b[1]) * (h[:count] - fresh)
        else:
            admit, keep, fresh, emit = _gates(given + own, 4)
            cell[:count] = sigmoid(keep) * cell[:count] + sigmoid(admit) * tanh(fresh)
            y = sigmoid(emit) * tanh(cell[:count])
            if len(weights) > 4:
                y = _product(y, weights[4:], h.size(1), quant_max, group_size)
        h[:count], outputs[at] = y, y
    return torch.cat(outputs), h, cell
