"""What it costs to read each packed weight once more on every call, to see if it has changed.

Torch 2.11 and 2.12 always need that, and later ones in shared memory. So run this on a later one.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fxq
from bench.support.models import distilbert, image_model, tokens
from bench.support.timing import in_turns

HEADER = ("Model", "Usual", "With checksums")


def _row(title: str, quantized: Any, *args: Any, **kwargs: Any) -> tuple[str, ...]:
    models = {"usual": quantized, "checked": copy.deepcopy(quantized).share_memory()}
    times = in_turns({name: partial(m, *args, **kwargs) for name, m in models.items()}, 15, 4)
    ratio = times.ratio("checked", to="usual")
    return title, times.ms("usual"), f"{times.ms('checked')} ({ratio:.2f}x)"


def rows() -> Iterator[tuple[str, ...]]:
    images = torch.randn(16, 3, 224, 224)
    quantized = fxq.quantize(image_model("ResNet-50"), [images], "static")
    for size in (1, 16):
        yield _row(f"ResNet-50, batch {size}", quantized, images[:size])
    quantized = fxq.quantize(distilbert(), [tokens(128)], "dynamic")
    for length in (2, 128):
        yield _row(f"DistilBERT, dynamic, {length} tokens", quantized, **tokens(length))
