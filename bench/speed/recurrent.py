"""One LSTM layer over 64 steps, beside float and torch.ao's dynamic one."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn
from torch.ao import quantization as ao

import fxq
from bench.support.timing import in_turns

HEADER = ("LSTM, 64 steps", "float", "torch.ao", "fxq")


def rows() -> Iterator[tuple[str, ...]]:
    for width, batch in ((128, 1), (512, 1), (1024, 1), (1024, 16)):
        model, x = nn.Sequential(nn.LSTM(width, width)).eval(), torch.randn(64, batch, width)
        models = {"float": model, "ao": ao.quantize_dynamic(model), "fxq": fxq.quantize(model, [x])}
        times = in_turns({name: partial(m, x) for name, m in models.items()}, 11, 2)
        cells = (
            f"{times.ms(name)} ({times.ratio(name, to='float'):.2f}x)" for name in ("ao", "fxq")
        )
        yield f"Width {width}, batch {batch}", times.ms("float"), *cells
