"""One pass of a prepared ResNet-18, against one pass of the float model."""

from collections.abc import Iterator
from functools import partial

import torch

import fxq
from bench.support.models import image_model
from bench.support.peers import ao_prepare
from bench.support.timing import in_turns

HEADER = ("ResNet-18 calibration pass", "float", "torch.ao", "fxq")


def rows() -> Iterator[tuple[str, ...]]:
    for size, repeats in ((1, 5), (16, 1)):
        model, x = image_model("ResNet-18"), torch.randn(size, 3, 224, 224)
        prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (x,))
        models = {"float": model, "ao": ao_prepare(model, x), "fxq": prepared}
        times = in_turns({name: partial(m, x) for name, m in models.items()}, 12, repeats)
        cells = [
            f"{times.ms(name)} ({times.ratio(name, to='float'):.2f}x)" for name in ("ao", "fxq")
        ]
        yield f"Batch {size}", times.ms("float"), *cells
