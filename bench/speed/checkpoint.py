"""A checkpoint of Llama-3-8B's shape, taken to 4 bits. It needs 30 GB for temporary files."""

import math
from collections.abc import Iterator

from bench.support.checkpoints import cost_of

HEADER = ("Random weights", "Device", "Tokens", "Peak memory of the host", "Time")
_SIZES = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
_ON_A_CPU, _ON_A_GPU = (5, 1, 512), (64, 4, 2048)  # the first is enough for GPTQ to run


def rows(device: str) -> Iterator[tuple[str, ...]]:
    shape = _ON_A_CPU if device == "cpu" else _ON_A_GPU
    cost = cost_of(_SIZES, shape, device=device, weight_bits=4, group_size=128, progress=True)
    figures = f"{math.prod(shape):,}", f"{cost.peak / 1e9:.2f} GB", f"{cost.seconds / 60:.1f} min"
    yield f"{cost.weights / 1e9:.1f}B", device, *figures
