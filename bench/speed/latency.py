"""Inference beside float, torch.ao, ONNX Runtime and OpenVINO, each with its own quantizer."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import fxq
from bench.support import runtimes
from bench.support.models import IMAGE_MODELS, distilbert, image_model, tokens
from bench.support.peers import ao_dynamic, ao_quantize
from bench.support.timing import in_turns

_RUNTIMES = ("ONNX Runtime", "OpenVINO")
_RIVALS = ("float", "torch.ao", *_RUNTIMES, "fxq")
HEADER = ("Model", *_RIVALS, "Against the faster runtime")
_ROUNDS, _PAUSE = 15, 0.1
_Models = dict[str, Callable[..., object]]


def _row(title: str, calls: dict[str, Callable[[], object]], repeats: int) -> tuple[str, ...]:
    times = in_turns(calls, _ROUNDS, repeats, pause=_PAUSE)
    ratio = max(times.ratio("fxq", to=name) for name in _RUNTIMES if name in calls)
    return title, *(times.ms(name) if name in calls else "" for name in _RIVALS), f"{ratio:.2f}x"


def _image_rows(name: str) -> Iterator[tuple[str, ...]]:
    model, batches = image_model(name), [torch.randn(8, 3, 224, 224) for _ in range(2)]
    models: _Models = {
        "float": model,
        "torch.ao": ao_quantize(model, batches),
        "ONNX Runtime": runtimes.ort_static(model, batches),
        "OpenVINO": runtimes.nncf_static(model, batches),
        "fxq": fxq.quantize(model, batches),
    }
    for size, repeats in ((1, 8), (16, 1)):
        x = torch.randn(size, 3, 224, 224)
        yield _row(f"{name}, batch {size}", {k: partial(m, x) for k, m in models.items()}, repeats)


def rows() -> Iterator[tuple[str, ...]]:
    model, text = distilbert(), tokens(128)
    models: _Models = {
        "float": model,
        "torch.ao": ao_dynamic(model),
        "ONNX Runtime": runtimes.ort_dynamic(model, text),
        "fxq": fxq.quantize(model, [text], "dynamic"),
    }
    yield _row("DistilBERT, dynamic, 1x128", {k: partial(m, **text) for k, m in models.items()}, 4)
    for name in IMAGE_MODELS:
        yield from _image_rows(name)
