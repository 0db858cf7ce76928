"""One fake quantizer in train mode, forward and backward, beside both of torch.ao's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import fxq
from bench.support.timing import in_turns

HEADER = ("Forward and backward", "torch.ao, fused", "torch.ao, plain", "fxq", "Against the faster")
ACTIVATION, WEIGHT = (8, 64, 56, 56), (3072, 768)


def _both_ways(quantizer: nn.Module, x: Tensor) -> Callable[[], object]:
    x, gradient = x.clone().requires_grad_(), torch.randn_like(x)
    wanted = [x, *(p for p in quantizer.to(x.device).parameters() if p.requires_grad)]
    return torch.enable_grad()(lambda: torch.autograd.grad(quantizer(x), wanted, gradient))


def _per_channel(library: Any, quantizer: Any) -> nn.Module:
    return quantizer(
        library.MovingAveragePerChannelMinMaxObserver,
        quant_min=-128,
        quant_max=127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
    )


def _ao_learnable() -> nn.Module:
    quantizer = _LearnableFakeQuantize(ao.MovingAverageMinMaxObserver, scale=0.03, zero_point=128.0)
    return quantizer.enable_param_learning()


def rows(device: str = "cpu") -> Iterator[tuple[str, ...]]:
    x, weight = torch.randn(ACTIVATION, device=device), torch.randn(WEIGHT, device=device)
    kinds = (ao.FusedMovingAvgObsFakeQuantize, ao.FakeQuantize, fxq.FakeQuantize)
    by_channel = [partial(_per_channel, *pair) for pair in zip((ao, ao, fxq), kinds, strict=True)]
    cases: list[tuple[str, Tensor, Any]] = [
        ("Activation, 1.6M floats", x, kinds),
        ("The same, channels last", x.to(memory_format=torch.channels_last), kinds),
        ("Per-channel weight, 3072x768", weight, by_channel),
        ("Learned scale, 1.6M floats", x, (None, _ao_learnable, fxq.LearnableFakeQuantize)),
    ]
    names = ("fused", "plain", "fxq")
    for title, data, makers in cases:
        pairs = zip(names, makers, strict=True)
        rivals = {name: _both_ways(make(), data) for name, make in pairs if make}
        times = in_turns(rivals, 21, 10, device)
        faster = min(times.ratio(name, to="fxq") for name in rivals if name != "fxq")
        yield title, *(times.ms(n) if n in rivals else "" for n in names), f"{faster:.1f}x faster"
