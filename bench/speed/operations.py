"""Where a model's time goes at batch 1, against what the multipliers and the memory allow."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fxq
from bench.support.models import image_model
from bench.support.peers import ao_gemm
from bench.support.timing import in_turns

HEADER = ("Model", "Op", "Calls", "Time", "Limit", "Against the limit")
_RUNS, _SMALLEST_SHARE = 15, 0.02
_REST = "Everything else"


@dataclass(frozen=True)
class _Work:
    kind: str
    operations: int  # two for each product
    size: int  # the bytes that it reads and writes


def _work_of(name: str, arguments: dict[str, Any], y: object) -> _Work:
    size = sum(x.nbytes for x in tree_leaves((arguments, y)) if isinstance(x, Tensor))
    if (weight := arguments.get("weight")) is None or not isinstance(y, Tensor):
        return _Work(name, 0, size)
    if name == "conv":
        name = "depthwise" if weight.size(1) == 1 else name
        name += " " + "x".join(map(str, weight.shape[2:]))
        name += ", strided" * (max(arguments["stride"]) > 1 and weight.size(1) > 1)
    return _Work(name, 2 * y.numel() * weight[0].numel(), size)


class _Census(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Work] = []

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **(kwargs or {}))
        if func.namespace == "fxq":
            named = dict(
                zip((wanted.name for wanted in func._schema.arguments), args, strict=False)
            )
            self.calls.append(_work_of(func.overloadpacket.__name__, named, y))
        return y


def _best_ms(call: Callable[[], object]) -> float:
    return min(in_turns({"": call}, 20, 3).rounds[""])


def _limits() -> tuple[float, float]:
    """Operations and bytes in a millisecond."""
    shapes = [(240, 512, 512), (960, 512, 512), (960, 1024, 1024), (3840, 512, 256)]
    rate = max(2 * math.prod(shape) / _best_ms(ao_gemm(*shape)) for shape in shapes)
    source, target = torch.ones(2, 1 << 26)
    return rate, 2 * source.nbytes / _best_ms(partial(target.copy_, source))


def _times_of_ops(call: Callable[[], object]) -> list[float]:
    """The median time of each of fxq's ops, in the order of their calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(_RUNS):
            call()
    times = [e.cpu_time_total / 1e3 for e in profile.events() if e.name.startswith("fxq::")]
    count = len(times) // _RUNS
    return [statistics.median(times[i::count]) for i in range(count)]


def _rows_of(
    title: str, call: Callable[[], object], rate: float, bandwidth: float
) -> Iterator[tuple[str, ...]]:
    whole = statistics.median(in_turns({"": call}, _RUNS).rounds[""])
    with _Census() as census:
        call()
    times, limits = defaultdict(list), defaultdict[str, float](float)
    for work, time in zip(census.calls, _times_of_ops(call), strict=True):
        times[work.kind].append(time)
        limits[work.kind] += max(work.operations / rate, work.size / bandwidth)
    rest = whole
    for kind in sorted(times, key=lambda kind: -sum(times[kind])):
        if (time := sum(times[kind])) >= _SMALLEST_SHARE * whole:
            cells = (f"{time:.2f} ms", f"{limits[kind]:.2f} ms", f"{time / limits[kind]:.2f}x")
            yield title, kind, str(len(times[kind])), *cells
            title, rest = "", rest - time
    yield title, _REST, "", f"{max(rest, 0):.2f} ms", "", ""


def rows() -> Iterator[tuple[str, ...]]:
    rate, bandwidth = _limits()
    yield "Limits", f"{rate / 1e6:.0f} GOP/s, {bandwidth / 1e6:.0f} GB/s", "", "", "", ""
    x = torch.randn(1, 3, 224, 224)
    for name in ("ResNet-18", "ResNet-50", "MobileNetV2"):
        model = fxq.quantize(image_model(name), [torch.randn(8, 3, 224, 224)])
        yield from _rows_of(name, partial(model, x), rate, bandwidth)
