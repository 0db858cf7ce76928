"""The ops of `fxq.ops.neutral` as fused Triton kernels. Only CUDA tensors cause this import."""

from fxq.ops.triton.launch import (
    fake_quantize,
    learned_gradient,
    masked_gradient,
    observe_fake_quantize,
    observe_histogram,
    observe_min_max,
    round_per_token,
)
from fxq.ops.triton.weights import round_in_turn, round_weights, weight_qparams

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
    "weight_qparams",
]
