"""What training wins back of the loss of post-training quantization, beside float tuned as long."""

import copy
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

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
_STEPS, _RATE = 128, 5e-5


@torch.enable_grad()
def _tuned(model: nn.Module, batches: list[Any]) -> nn.Module:
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for number in torch.randperm(len(batches)).tolist():
        model(**batches[number], labels=batches[number]["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


def _language(task: Task) -> Iterator[str]:
    sample = task.calibration[:: _STEPS // 16]
    calibrated = fxq.quantize(task.model, sample, weight_bits=4, group_size=128, convert=False)
    prepared = fxq.prepare_qat_fx(calibrated, {}, (), example_kwargs=sample[0])
    before = [task.text(m)[0] for m in (task.model, fxq.convert_fx(calibrated), prepared)]
    trained = fxq.convert_fx(_tuned(prepared, task.calibration))
    after = [
        task.text(m)[0] for m in (_tuned(copy.deepcopy(task.model), task.calibration), trained)
    ]
    yield from (f"{perplexity:.2f}" for perplexity in (*before, *after))
    yield f"{1 - math.log(after[1] / after[0]) / math.log(before[1] / before[0]):.0%}"


def _start(task: Task) -> Iterator[str]:
    calibrated = fxq.quantize(task.model, task.calibration, convert=False)
    mapping, example = fxq.get_default_qat_qconfig_mapping(), (task.calibration[0][:2],)
    prepared = fxq.prepare_qat_fx(calibrated, mapping, example)
    return (f"{task.classes(m)[1]:.1%}" for m in (task.model, fxq.convert_fx(calibrated), prepared))


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    if "GPT-2" in models:
        task = wikitext("distilbert/distilgpt2", _STEPS)(data, 1)
        yield "DistilGPT-2, 4 bits in groups of 128", "Perplexity", *_language(task)
    if "MobileNetV3-S" in models:
        yield "MobileNetV3-Small", "Agreement", *_start(TASKS["MobileNetV3-S"](data, 1)), "", "", ""
