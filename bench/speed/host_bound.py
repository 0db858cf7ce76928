"""A training step of models so narrow that arithmetic is free, as for small batches on a GPU."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

from bench.support.peers import ao_prepare_qat
from bench.support.steps import Prepare, Training, bert, in_float, with_fxq
from bench.support.timing import in_turns

HEADER = ("Host-bound step", "float", "torch.ao", "fxq", "Op calls", "Launches", "For weights")
_MODELS = {
    "MobileNetV2": Training(
        partial(torchvision.models.mobilenet_v2, width_mult=0.05), (2, 3, 8, 8)
    ),
    "BERT, 12 layers": Training(partial(bert, 16, 12), (2, 4)),
    "BERT, 24 layers": Training(partial(bert, 16, 24), (2, 4)),
}


class _Counting(TorchDispatchMode):
    """Counts fxq's op calls, and the kernels that the Triton form of each would launch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.launches = 0, Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "fxq":
            self.calls += 1
            if importlib.util.find_spec("triton"):
                from fxq.ops import triton

                with mock.patch("fxq.ops.triton.launch.launch") as launch:
                    getattr(triton, name := func.overloadpacket.__name__)(*args)
                self.launches[name] += launch.call_count
        return func(*args, **(kwargs or {}))


def _counts(step: Callable[[], None]) -> Iterator[str]:
    with _Counting() as counted:
        step()
    for_weights = sum(count for name, count in counted.launches.items() if "weight" in name)
    return map(str, (counted.calls, counted.launches.total(), for_weights))


def rows() -> Iterator[tuple[str, ...]]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name, training in _MODELS.items():
        rivals: dict[str, Prepare] = {"float": in_float, "fxq": with_fxq}
        rivals |= {} if "BERT" in name else {"torch.ao": ao_prepare_qat}  # which cannot trace it
        steps = {rival: training.step(prepare) for rival, prepare in rivals.items()}
        times = in_turns(steps, 30, 10)
        cells = {r: f"{times.ms(r)} ({times.ratio(r, to='float'):.2f}x)" for r in rivals}
        yield (
            name,
            times.ms("float"),
            cells.get("torch.ao", ""),
            cells["fxq"],
            *_counts(steps["fxq"]),
        )
    torch.set_num_threads(threads)
