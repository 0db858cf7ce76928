"""What training wins back of the loss of post-training quantization, beside float tuned as long."""

import copy
import math
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import nn

import fxq
from bench.support.tasks import TASKS, Task, wikitext

HEADER = (
    "Model",
    "Measure",
    "Float",
    "Post-training",
    "Start of training",
    "Float, tuned",
    "Tuned",
    "Won back",
)
_WINDOWS, _STEPS = 128, 64
_MATRIX_RATE, _VECTOR_RATE = 2e-5, 3e-4


@torch.enable_grad()
def _distilled(model: nn.Module, task: Task) -> nn.Module:
    """Trains on float's own predictions, without dropout."""
    rates = {True: _MATRIX_RATE, False: _VECTOR_RATE}
    groups = [
        {"params": [p for p in model.eval().parameters() if (p.dim() > 1) == kind], "lr": rate}
        for kind, rate in rates.items()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    for batch in task.calibration[1 :: _WINDOWS // _STEPS]:
        with torch.no_grad():
            wanted = task.model(**batch).logits[0].softmax(1)
        nn.functional.cross_entropy(model(**batch).logits[0], wanted).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def _language(task: Task) -> Iterator[str]:
    sample = task.calibration[:: _WINDOWS // 16]
    calibrated = fxq.quantize(task.model, sample, weight_bits=4, group_size=128, convert=False)
    prepared = fxq.prepare_qat_fx(calibrated, {}, (), example_kwargs=sample[0])
    before = [task.text(m) for m in (task.model, fxq.convert_fx(calibrated), prepared)]
    trained = fxq.convert_fx(_distilled(prepared, task))
    after = [task.text(m) for m in (_distilled(copy.deepcopy(task.model), task), trained)]
    yield from (f"{perplexity:.2f} ({kl:.3f})" for perplexity, kl in (*before, *after))
    best = min(before[0][0], after[0][0])
    yield f"{1 - math.log(after[1][0] / best) / math.log(before[1][0] / before[0][0]):.0%}"


def _start(task: Task) -> Iterator[str]:
    calibrated = fxq.quantize(task.model, task.calibration, convert=False)
    mapping, example = fxq.get_default_qat_qconfig_mapping(), (task.calibration[0][:2],)
    prepared = fxq.prepare_qat_fx(calibrated, mapping, example)
    return (f"{task.classes(m)[1]:.1%}" for m in (task.model, fxq.convert_fx(calibrated), prepared))


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    if "GPT-2" in models:
        task = wikitext("distilbert/distilgpt2", _WINDOWS)(data, 1)
        yield "DistilGPT-2, 4 bits in groups of 128", "Perplexity (KL)", *_language(task)
    if "MobileNetV3-S" in models:
        yield "MobileNetV3-Small", "Agreement", *_start(TASKS["MobileNetV3-S"](data, 1)), "", "", ""
