"""Subclasses of batch norm that do more in their forward, as timm's apply an activation.

Such a forward branches on its mode, so a graph that will be trained cannot hold it as it is. But if
all that depends on the mode is what torch's own norm does too, the graph can call that and trace
the rest. The norm can then be folded.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import BatchNorm
from fxq.ops.vocabulary import batch_norm_of
from fxq.tracking.snapshot import undone
from fxq.tracking.watching import AtenLog, intercepted, patched


def _run(module: nn.Module, x: Tensor) -> tuple[Any, list[str]]:
    x = x.clone()
    with undone([]), AtenLog() as log:
        return module.forward(x), [call.signature for call in log.calls]


def _trains_like_torchs(norm: BatchNorm, example: Tensor) -> bool:
    own, rest, stock = (copy.deepcopy(norm).train() for _ in range(3))
    rest.training = False

    def stock_norm(original: object, x: Tensor, *_: object, **__: object) -> Tensor:
        with patched(F, "batch_norm", original):
            return batch_norm_of(x, stock)

    x = torch.cat([example, 2 * example + 1])  # one sample may be too few for statistics
    wanted, wanted_ops = _run(own, x)
    with intercepted(F, "batch_norm", stock_norm):
        got, got_ops = _run(rest, x)
    pairs = [(wanted, got), *zip(own.buffers(False), stock.buffers(False), strict=True)]
    return wanted_ops == got_ops and all(torch.equal(a, b) for a, b in pairs)


def can_split(module: nn.Module, example: object) -> bool:
    if not (isinstance(module, BatchNorm) and isinstance(example, Tensor)):
        return False
    try:
        return module.running_mean is not None and _trains_like_torchs(module, example)
    except Exception:  # it is then traced, or not, like any other module
        return False
