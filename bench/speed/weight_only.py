"""Linear layers on a few rows, as in generation. No cache holds their 100M weights."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.ao import quantization as ao

import fxq
from bench.support.timing import in_turns

HEADER = (
    "Six layers of 2048x8192",
    "float32",
    "bfloat16",
    "torch.ao, dynamic",
    "fxq, dynamic",
    "fxq, 8 bits",
    "fxq, 4 bits",
)


def rows() -> Iterator[tuple[str, ...]]:
    sizes = [(2048, 8192), (8192, 2048)] * 3
    model, example = (
        nn.Sequential(*(nn.Linear(*size) for size in sizes)).eval(),
        [torch.randn(1, 2048)],
    )
    models = {
        "float": model,
        "bfloat16": copy.deepcopy(model).bfloat16(),
        "ao": ao.quantize_dynamic(model),
        "dynamic": fxq.quantize(model, example, "dynamic"),
        **{str(n): fxq.quantize(model, example, "weight_only", weight_bits=n) for n in (8, 4)},
    }
    for count in (1, 2, 4, 8, 64):
        x = torch.randn(count, 2048)
        calls = {n: partial(m, x.bfloat16() if n == "bfloat16" else x) for n, m in models.items()}
        times = in_turns(calls, 9, 2)
        cells = [f"{times.ms(name)} ({times.ratio(name, to='float'):.2f}x)" for name in models]
        yield f"{count} row{'s' * (count > 1)}", times.ms("float"), *cells[1:]
