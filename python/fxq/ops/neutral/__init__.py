"""The observer, fake-quantize and GPTQ ops in plain PyTorch, for any device.

Each function takes the arguments of the `torch.ops.fxq` op of its name. They are also the
definitions that the CPU and Triton kernels must equal. So they keep to float32, which every device
has, and divide only by tensors, since CUDA multiplies by the reciprocal of a Python number. None
but `search_range` reads a value on the host.
"""

from fxq.ops.neutral.gptq import round_in_turn
from fxq.ops.neutral.histogram import observe_histogram, search_range
from fxq.ops.neutral.ranges import observe_min_max
from fxq.ops.neutral.rounding import (
    fake_quantize,
    learned_gradient,
    masked_gradient,
    observe_fake_quantize,
    round_per_token,
)
from fxq.ops.neutral.weights import round_weights, weight_qparams

__all__ = [
    "fake_quantize",
    "learned_gradient",
    "masked_gradient",
    "observe_fake_quantize",
    "observe_histogram",
    "observe_min_max",
    "round_in_turn",
    "round_per_token",
    "round_weights",
    "search_range",
    "weight_qparams",
]
