"""The same ops for devices that record a graph, as XLA does, and so have no views or mutation.

torch rewrites those for its own ops, in a layer between autograd and the device.
"""

from collections.abc import Callable
from functools import partial

import torch

from fxq._torch import above_functionalization
from fxq.ops import neutral
from fxq.ops.devices import INT8_OPS, library

# That layer rejects a custom op that mutates, so these are taken apart above it.
_MUTATING: dict[str, Callable[..., object]] = {
    "observe_min_max": torch.no_grad()(neutral.observe_min_max),
    "observe_histogram": torch.no_grad()(neutral.observe_histogram),
    "observe_fake_quantize": partial(
        neutral.observe_fake_quantize, round_with=torch.ops.fxq.fake_quantize
    ),
}


def add_above_the_layer(name: str, function: Callable[..., object]) -> None:
    for key in ("AutogradLazy", "AutogradXLA"):
        library.impl(name, function, key)


for _name in neutral.__all__:
    if _name in _MUTATING:
        add_above_the_layer(_name, _MUTATING[_name])
        continue
    for _key in ("Lazy", "XLA"):
        library.impl(_name, partial(above_functionalization, getattr(neutral, _name)), _key)

# Their definitions use ops that only come apart above that layer.
for _name, _kernel in INT8_OPS.items():
    add_above_the_layer(_name, _kernel)
