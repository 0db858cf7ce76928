"""Inference with ResNet-18, on each engine."""

from collections.abc import Iterator
from functools import partial

import torch

import fxq
from bench.models import resnet18
from bench.peers import ao_quantize
from bench.timing import in_turns

HEADER = ("ResNet-18 latency", "float", "torch.ao", *(f"fxq, {name}" for name in fxq.engines()))


def rows() -> Iterator[tuple[str, ...]]:
    model, batches = resnet18(), [torch.randn(8, 3, 224, 224)]
    prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (batches[0],))
    fxq.calibrate(prepared, batches)
    models = {"float": model, "ao": ao_quantize(model, batches)}
    models |= {name: fxq.convert_fx(prepared, engine=name) for name in fxq.engines()}
    for size, repeats in ((1, 8), (16, 1)):
        x = torch.randn(size, 3, 224, 224)
        times = in_turns({name: partial(m, x) for name, m in models.items()}, 16, repeats)
        cells = [f"{times.ms(name)} ({times.ratio(name, to='ao'):.2f}x)" for name in fxq.engines()]
        yield f"Batch {size}", times.ms("float"), times.ms("ao"), *cells
