"""Classifiers on labelled data, with each library's defaults."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import fxq
from bench import peers, runtimes
from bench.tasks import MODES, TASKS, Task

HEADER = ("Agreement with float (top-1, SQNR)", "float", "torch.ao", "ONNX Runtime", "NNCF", "fxq")

Peer = Callable[[Task], Any] | None
_STATIC: tuple[Peer, ...] = (
    lambda task: peers.ao_quantize(task.model, task.calibration),
    lambda task: runtimes.ort_static(task.model, task.calibration),
    lambda task: runtimes.nncf_static(task.model, task.calibration),
)
_DYNAMIC: tuple[Peer, ...] = (
    lambda task: peers.ao_dynamic(task.model),
    lambda task: runtimes.ort_dynamic(task.model, task.calibration[0]),
    None,
)
_RUNS = {
    "ResNet-18": ("static", _STATIC),
    "ResNet-50": ("static", _STATIC),
    "ViT-B": ("static", (None, None, _STATIC[2])),
    "DistilBERT": ("dynamic", _DYNAMIC),
}


def _cell(task: Task, model: Any) -> str:
    top1, agreement, sqnr = task.classes(model)
    return f"{agreement:.1%} ({top1:.1%}, {sqnr:.1f} dB)"


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    for name, (mode, rivals) in _RUNS.items():
        if name in models:
            task = TASKS[name](data, 1)
            quantized = fxq.quantize(task.model, task.calibration, **MODES[mode])
            share = fxq.summary(quantized).int8_mac_fraction
            cells = [_cell(task, peer(task)) if peer else "" for peer in rivals]
            title = f"{name}, {mode}, {share:.0%} int8"
            yield title, f"({task.classes(task.model)[0]:.1%})", *cells, _cell(task, quantized)
