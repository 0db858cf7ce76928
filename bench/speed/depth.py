"""The memory and the time of `quantize_pretrained`, as a Llama of width 768 gets deeper."""

from collections.abc import Iterator
from typing import Any

from bench.support.checkpoints import cost_of

_DEPTHS = (4, 40)
HEADER = ("From 4 to 40 blocks", "Peak memory", "Time")
_SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
_MODES: dict[str, dict[str, Any]] = {
    "4 bits": {"weight_bits": 4},
    "4 bits, compressed-tensors": {"weight_bits": 4, "format": "compressed-tensors"},
    "Auto": {},
}


def rows() -> Iterator[tuple[str, ...]]:
    for name, options in _MODES.items():
        sizes = ({**_SIZES, "vocab_size": 8192, "num_hidden_layers": n} for n in _DEPTHS)
        low, high = (cost_of(each, (8, 1, 256), device="cpu", **options) for each in sizes)
        yield (
            name,
            f"{low.peak / 1e9:.2f} to {high.peak / 1e9:.2f} GB ({high.peak / low.peak:.2f}x)",
            f"{low.seconds:.0f} to {high.seconds:.0f} s ({high.seconds / low.seconds:.1f}x)",
        )
