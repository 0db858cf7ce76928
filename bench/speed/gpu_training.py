"""Training steps in bfloat16 autocast at a GPU's sizes, launched one by one and as a CUDA graph."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torchvision

import fxq
from bench.support.peers import ao_prepare_qat
from bench.support.steps import Prepare, Training, bert, in_float, llama, with_fxq
from bench.support.timing import in_turns

HEADER = ("Step in bfloat16 autocast", "float", "torch.ao", "fxq", "Goal")
_ON_IMAGES: dict[str, Prepare] = {"float": in_float, "torch.ao": ao_prepare_qat, "fxq": with_fxq}
_ON_TEXT: dict[str, Prepare] = {"float": in_float, "fxq": with_fxq}  # torch.ao cannot trace those
_IN_GROUPS = _ON_TEXT | {"fxq": partial(with_fxq, qconfig=fxq.get_weight_only_qconfig(4, 32))}
_CASES = {
    "ResNet-50, batch 256": (torchvision.models.resnet50, (256, 3, 224, 224), _ON_IMAGES, "1.10x"),
    "ResNet-18, batch 32": (torchvision.models.resnet18, (32, 3, 224, 224), _ON_IMAGES, "1.25x"),
    "BERT-base, 32x128": (partial(bert, 768, 12), (32, 128), _ON_TEXT, "1.10x"),
    "Llama, 1.1B at 4 bits, 4x2048": (
        partial(llama, 2048, 16, 32000),
        (4, 2048),
        _IN_GROUPS,
        "1.10x",
    ),
}


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def _row(
    name: str, steps: dict[str, Callable[[], None]], device: str, goal: str
) -> tuple[str, ...]:
    times = in_turns(steps, *((1, 1) if device == "cpu" else (5, 10)), device)
    cells = {r: f"{times.ms(r)} ({times.ratio(r, to='float'):.2f}x)" for r in steps}
    return name, times.ms("float"), cells.get("torch.ao", ""), cells["fxq"], goal


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    for name, (model, shape, rivals, goal) in _CASES.items():
        if device == "cpu" and "Llama" in name:  # a rehearsal has no room for it
            continue
        training = Training(model, (2, *shape[1:]) if device == "cpu" else shape, autocast=True)
        steps = {rival: training.step(prepare, device) for rival, prepare in rivals.items()}
        yield _row(name + ", cut to 2" * (device == "cpu"), steps, device, goal)
        if name.startswith("ResNet-18") and device.startswith("cuda"):
            steps = {rival: training.step(rivals[rival], device) for rival in ("float", "fxq")}
            replays = {rival: _captured(step) for rival, step in steps.items()}
            yield _row(f"{name}, as a CUDA graph", replays, device, "")
