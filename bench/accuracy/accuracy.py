"""Pretrained models on real data, with each library's defaults."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import fxq
from bench.support import peers, runtimes
from bench.support.tasks import TASKS, Task

HEADER = ("Model", "Measure", "torch.ao", "ONNX Runtime", "NNCF", "fxq")

Peer = Callable[[Task], Any] | None
_FOR_IMAGES: tuple[Peer, ...] = (
    lambda task: peers.ao_quantize(task.model, task.calibration),
    lambda task: runtimes.ort_static(task.model, task.calibration),
    lambda task: runtimes.nncf_static(task.model, task.calibration),
)
_FOR_TEXT: tuple[Peer, ...] = (
    lambda task: peers.ao_dynamic(task.model),
    lambda task: runtimes.ort_dynamic(task.model, task.calibration[0]),
    _FOR_IMAGES[2],
)
_FOR_VISION_TRANSFORMERS = (None, _FOR_TEXT[1], _FOR_IMAGES[2])


def _agreement(task: Task, model: Any) -> str:
    top1, agreement, sqnr = task.classes(model)
    if model is task.model:
        return f"Agreement (top-1, of {top1:.1%}; SQNR)"
    return f"{agreement:.1%} ({top1:.1%}; {sqnr:.1f} dB)"


def _cosine(task: Task, model: Any) -> str:
    return "Cosine to float" if model is task.model else f"{task.cosine(model):.4f}"


def _next_tokens(task: Task, model: Any) -> str:
    return "Next-token agreement" if model is task.model else f"{task.next_tokens(model):.1%}"


def _perplexity(task: Task, model: Any) -> str:
    ours, floats = task.text(model)[0], task.text(task.model)[0]
    return f"Perplexity, of {floats:.1f}" if model is task.model else f"{ours / floats:.3f}x"


# Each measure gives its own title for the float model.
RUNS = {
    "ResNet-18": (_agreement, _FOR_IMAGES),
    "ResNet-50": (_agreement, _FOR_IMAGES),
    "MobileNetV3-S": (_agreement, _FOR_IMAGES),
    "EfficientNet-B0": (_agreement, _FOR_IMAGES),
    "ViT-B": (_agreement, (None, None, _FOR_IMAGES[2])),
    "DINOv2-S": (_cosine, _FOR_VISION_TRANSFORMERS),
    "DistilBERT": (_agreement, (*_FOR_TEXT[:2], None)),
    "Flan-T5": (_next_tokens, (None, *_FOR_TEXT[1:])),
    "SmolLM2": (_perplexity, _FOR_TEXT),
}


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    for name, (measure, rivals) in RUNS.items():
        if name in models:
            task = TASKS[name](data, 1)
            quantized = fxq.quantize(task.model, task.calibration)
            share = fxq.summary(quantized).int8_mac_fraction
            cells = [measure(task, peer(task)) if peer else "" for peer in rivals]
            ours = f"{measure(task, quantized)}, {share:.0%} quantized"
            yield name, measure(task, task.model), *cells, ours
