"""How the time to prepare and to convert grows with the number of layers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import fxq
from bench.support.timing import in_turns

HEADER = ("Time", "100 layers", "300 layers", "1,000 layers", "For each layer, 1,000 against 100")
COUNTS = (100, 300, 1000)


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.norm(self.conv(x)) / 100).relu()


class _Branching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x).tanh() if len(x) > 1 else x


class _Stateful(_Branching):
    def forward(self, x: Tensor) -> Tensor:
        self.latest = self.linear(x)
        return self.latest.tanh()


LAYERS: dict[str, Callable[[], nn.Module]] = {
    "Linear and ReLU": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU()),
    "Residual convs": _Residual,
    "Blocks that branch": _Branching,
    "Blocks that keep state": _Stateful,
}


def rows() -> Iterator[tuple[str, ...]]:
    x, mapping = torch.randn(2, 8, 8, 8), fxq.get_default_qconfig_mapping()
    for name, layer in LAYERS.items():
        models = {str(n): nn.Sequential(*(layer() for _ in range(n))).eval() for n in COUNTS}
        prepare = {n: partial(fxq.prepare_fx, model, mapping, (x,)) for n, model in models.items()}
        prepared = {n: step() for n, step in prepare.items()}
        for model in prepared.values():
            model(x)
        convert = {n: partial(fxq.convert_fx, model) for n, model in prepared.items()}
        for verb, steps in (("prepare", prepare), ("convert", convert)):
            times = in_turns(steps, 3, warm_up=False)
            ratio = times.ratio("1000", to="100") / 10
            yield f"{name}: {verb}", *map(times.ms, steps), f"{ratio:.2f}x"
