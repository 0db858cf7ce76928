"""The same ops for devices that record a graph, as XLA does, and so have no views or mutation.

torch rewrites those for its own ops, in a layer between autograd and the device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fxq.ops import neutral
from fxq.ops.devices import library

# That layer rejects a custom op that mutates, so these are taken apart above it.
_MUTATING: dict[str, Callable[..., Any]] = {
    "observe_min_max": torch.no_grad()(neutral.observe_min_max),
    "observe_histogram": torch.no_grad()(neutral.observe_histogram),
    "observe_fake_quantize": partial(
        neutral.observe_fake_quantize, round_with=torch.ops.fxq.fake_quantize
    ),
}


def _unwrapped(tensor: Tensor) -> Tensor:
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def _through_the_layer(function: Callable[..., Any], *arguments: Any) -> Any:
    """The other ops arrive below it, and go back up to use views."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        result = function(*tree_map_only(Tensor, torch._to_functional_tensor, arguments))
        return tree_map_only(Tensor, _unwrapped, result)


def add_mutating_op(name: str, function: Callable[..., Any]) -> None:
    for key in ("AutogradLazy", "AutogradXLA"):
        library.impl(name, function, key)


for _name in neutral.__all__:
    if _name in _MUTATING:
        add_mutating_op(_name, _MUTATING[_name])
        continue
    for _key in ("Lazy", "XLA"):
        library.impl(_name, partial(_through_the_layer, getattr(neutral, _name)), _key)
