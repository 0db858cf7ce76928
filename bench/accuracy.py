"""ResNet-18 on labelled photos, with each library's defaults."""

from collections.abc import Iterator
from pathlib import Path

import torch

import fxq
from bench.models import photos, resnet18
from bench.peers import ao_quantize

HEADER = ("ResNet-18", "Top-1", "Agreement with float", "SQNR of centred logits")


def rows(imagenet: Path) -> Iterator[tuple[str, ...]]:
    model, (calibration, _) = resnet18(), photos(imagenet / "calibration")
    batches, labels = photos(imagenet / "eval")
    wanted = torch.cat([model(batch) for batch in batches])
    yield "float", f"{(wanted.argmax(1) == labels).double().mean():.1%}", "", ""
    for name, quantize in (("torch.ao", ao_quantize), ("fxq", fxq.quantize)):
        quantized = quantize(model, calibration)
        got = torch.cat([quantized(batch) for batch in batches])
        top1, agreement = ((got.argmax(1) == c).double().mean() for c in (labels, wanted.argmax(1)))
        # Adding a constant to all logits changes no prediction, so it counts as neither.
        signal, noise = (y - y.mean(1, keepdim=True) for y in (wanted, got - wanted))
        sqnr = 20 * (signal.norm() / noise.norm()).log10()
        yield name, f"{top1:.1%}", f"{agreement:.1%}", f"{sqnr:.1f} dB"
