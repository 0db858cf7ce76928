"""A whole training step, with SGD, on 16 images of 224x224: its time, and its peak memory."""

from collections.abc import Iterator
from functools import partial

import torch
import torchvision
from torch import nn

import fxq
from bench.support.peers import ao_prepare_qat
from bench.support.steps import Prepare, Training, in_float, time_and_memory, with_fxq

HEADER = ("Training step", "float", "torch.ao", "fxq", "fxq, learned scales")
_LEARNED = fxq.QConfig(
    fxq.LearnableFakeQuantize, fxq.LearnableFakeQuantize.with_args(qscheme="per_channel_symmetric")
)
_RIVALS: dict[str, Prepare] = {
    "float": in_float,
    "torch.ao": ao_prepare_qat,
    "fxq": with_fxq,
    "learned": partial(with_fxq, qconfig=_LEARNED),
}


def _channels_last() -> nn.Module:
    return torchvision.models.mobilenet_v2().to(memory_format=torch.channels_last)


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    models = {
        "ResNet-18": torchvision.models.resnet18,
        "MobileNetV2": torchvision.models.mobilenet_v2,
        "MobileNetV2, channels last": _channels_last,
    }
    for name, model in models.items():
        yield from time_and_memory(name, Training(model, (16, 3, 224, 224)), _RIVALS, device)
