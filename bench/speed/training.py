"""A whole training step, with SGD, on 16 images of 224x224: its time, and its peak memory."""

import copy
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

import fxq
from bench.support import memory
from bench.support.peers import ao_prepare_qat
from bench.support.timing import in_turns

HEADER = ("Training step", "float", "torch.ao", "fxq", "fxq, learned scales")
MODELS: dict[str, Callable[[], nn.Module]] = {
    "ResNet-18": torchvision.models.resnet18,
    "MobileNetV2": torchvision.models.mobilenet_v2,
    "MobileNetV2, channels last": lambda: torchvision.models.mobilenet_v2().to(
        memory_format=torch.channels_last
    ),
}
_LEARNED = fxq.QConfig(
    fxq.LearnableFakeQuantize, fxq.LearnableFakeQuantize.with_args(qscheme="per_channel_symmetric")
)
PREPARE: dict[str, Callable[[nn.Module, Tensor], nn.Module]] = {
    "float": lambda model, x: copy.deepcopy(model),
    "torch.ao": ao_prepare_qat,
    "fxq": lambda model, x: fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,)),
    "learned": lambda model, x: fxq.prepare_qat_fx(model, {"": _LEARNED}, (x,)),
}


def _step(name: str, rival: str, device: str) -> Callable[[], None]:
    torch.manual_seed(0)
    x, labels = torch.randn(16, 3, 224, 224, device=device), torch.arange(16, device=device)
    model = PREPARE[rival](MODELS[name]().to(device).train(), x[:1])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    @torch.enable_grad()
    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return step


def _peak_megabytes(name: str, rival: str, device: str) -> float:
    """Of the model, its optimizer and three steps. On a CPU, that is the growth of the process."""
    warnings.simplefilter("ignore")
    torch.optim.SGD([torch.zeros(1)], 1).step()  # its first use imports much of torch
    before = memory.resident()
    step = _step(name, rival, device)
    for _ in range(3):
        step()
    if device != "cpu":
        return torch.accelerator.max_memory_allocated() / 1e6
    return (memory.peak() - before) / 1e6


def _in_new_process(name: str, rival: str, device: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_megabytes, name, rival, device).result()


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    for name in MODELS:
        steps = {rival: _step(name, rival, device) for rival in PREPARE}
        times = in_turns(steps, 7, 1 if device == "cpu" else 20, device)
        cells = [f"{times.ms(r)} ({times.ratio(r, to='float'):.2f}x)" for r in PREPARE]
        yield f"{name}: time", times.ms("float"), *cells[1:]
        del steps
        first, *peaks = (_in_new_process(name, rival, device) for rival in PREPARE)
        cells = [f"{peak:.0f} MB ({peak / first:.2f}x)" for peak in peaks]
        yield f"{name}: peak memory", f"{first:.0f} MB", *cells
