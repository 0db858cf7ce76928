"""One call of an observer that has already seen data."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.ao import quantization as ao

import fxq
from bench.support.timing import in_turns

HEADER = ("Measure", "torch.ao", "fxq", "Result")
SMALL, LARGE = (8, 64, 56, 56), (32, 64, 112, 112)


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    cases = [
        ("Histogram, 1.6M floats", "HistogramObserver", torch.randn(SMALL), 10),
        ("Histogram, 1.6M floats after ReLU", "HistogramObserver", torch.randn(SMALL).relu(), 10),
        ("Histogram, 26M floats", "HistogramObserver", torch.randn(LARGE), 2),
        ("Per-channel min-max, 3072x768", "PerChannelMinMaxObserver", torch.randn(3072, 768), 10),
    ]
    for title, name, x, repeats in cases:
        rivals = {
            lib.__name__: partial(getattr(lib, name)().to(device), x.to(device))
            for lib in (ao, fxq)
        }
        times = in_turns(rivals, 15, repeats, device)
        faster = times.ratio(ao.__name__, to="fxq")
        yield title, times.ms(ao.__name__), times.ms("fxq"), f"{faster:.1f}x faster"

    x = torch.randn(LARGE, device=device)
    rivals = {
        "ao": partial(ao.MinMaxObserver().to(device), x),
        "fxq": partial(fxq.MinMaxObserver(), x),
    }
    times = in_turns({**rivals, "sum": x.sum}, 31, 5, device)
    own, peer = (times.ratio(name, to="sum") for name in ("fxq", "ao"))
    result = f"{own:.2f}x `x.sum()` (torch.ao {peer:.2f}x)"
    yield "Min-max, 26M floats", times.ms("ao"), times.ms("fxq"), result
