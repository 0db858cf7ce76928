"""Keeps the ranges of a model in training equal on all ranks.

Each rank moves its ranges by its own batch. Taking the widest afterwards gives what the joint batch
would have, because they all start from one range, and a moving average is monotonic.
"""

import math
import warnings
import weakref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fxq._torch import (
    active_ddp,
    buffers_of,
    copy_each,
    is_in_backward,
    is_joining,
    is_sharded,
    mesh_of,
    refresh_buffers,
)
from fxq.errors import ConfigError, FxqWarning
from fxq.observers.min_max import is_stock_min_max
from fxq.observers.switches import Observing, Rounding
from fxq.ops.devices import library
from fxq.ops.neutral.ranges import current_range
from fxq.paths import join
from fxq.runtime.training import FROZEN

_STATE = ("min_val", "max_val", "seen", "skipped")
_adjusted: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _observers(model: nn.Module) -> list[nn.Module]:
    return [m.activation_post_process for m in model.modules() if isinstance(m, Observing)]


def _state(model: nn.Module) -> list[list[Tensor]]:
    observers = [observer for observer in _observers(model) if is_stock_min_max(observer)]
    return [[getattr(observer, name) for observer in observers] for name in _STATE]


def _unmerged(model: nn.Module) -> str:
    names = {
        type(observer).__name__ for observer in _observers(model) if not is_stock_min_max(observer)
    }
    return ", ".join(sorted(names))


def _merge(state: list[list[Tensor]], group: "dist.ProcessGroup | None") -> None:
    device = state[0][0].device
    *ends, skipped = (torch.cat([t.reshape(-1).to(device) for t in part]) for part in state)
    low, high = current_range(*ends)
    packed = torch.cat([-low, high, skipped.float()])
    dist.all_reduce(packed, dist.ReduceOp.MAX, group)
    negated, high, skipped = packed.split([len(low), len(low), len(skipped)])
    known = high > -math.inf
    merged = ((-negated).where(known, 0), high.where(known, 0), known.float(), skipped.long())
    for part, values in zip(state, merged, strict=True):
        pieces = values.split([tensor.numel() for tensor in part])
        copy_each(part, [p.view(t.shape) for p, t in zip(pieces, part, strict=True)])


def sync_ranges(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Widens each range of a model in training to cover those of all ranks, in one collective.

    `DistributedDataParallel` and FSDP2 do not need it. Without a process group it does nothing.
    """
    if not isinstance(model, nn.Module) or not any(
        isinstance(m, Observing | Rounding) for m in model.modules()
    ):
        raise ConfigError(
            f"sync_ranges takes the result of prepare_qat_fx, and this {type(model).__name__} has "
            "no fake quantizers."
        )
    if unmerged := _unmerged(model):
        raise ConfigError(f"sync_ranges cannot merge {unmerged}. Train with min-max observers.")
    state = _state(model)
    if state[0] and dist.is_available() and dist.is_initialized():
        _merge(state, group)


def _stop_broadcasting(ddp: DistributedDataParallel) -> None:
    """Keeps DDP from broadcasting fxq's buffers on each step, which would only add collectives."""
    ours: list[nn.Module] = [m for m in ddp.module.modules() if isinstance(m, Observing | Rounding)]
    owners = {*ours, *filter(is_stock_min_max, _observers(ddp.module))}
    for path, module in ddp.module.named_modules():
        names = (
            buffers_of(module).keys() if module in owners else buffers_of(module).keys() & {FROZEN}
        )
        ddp.parameters_to_ignore.update(join(path, name) for name in names)
    refresh_buffers(ddp)
    if unmerged := _unmerged(ddp.module):
        message = f"{unmerged} cannot be merged across ranks, and follows rank 0's data alone."
        warnings.warn(message, FxqWarning, stacklevel=2)


def _share_ranges(*state: list[Tensor]) -> None:
    ddp = active_ddp()
    if ddp is None or not ddp.require_backward_grad_sync:
        return
    if is_joining(ddp):
        message = "Under Join, a rank may be missing from a step, so ranges follow one rank's data."
        warnings.warn(message, FxqWarning, stacklevel=2)
        return
    if ddp not in _adjusted:
        _adjusted.add(ddp)
        _stop_broadcasting(ddp)
    if state[0]:
        _merge(list(state), ddp.process_group)


# As an op it can ask about DDP when it runs, even from inside a compiled model.
library.define(
    "share_ranges(Tensor(a!)[] min, Tensor(b!)[] max, Tensor(c!)[] seen, Tensor(d!)[] skipped) "
    "-> ()"
)
library.impl("share_ranges", _share_ranges, "CompositeExplicitAutograd")
torch.library.register_fake("fxq::share_ranges", lambda *_: None, lib=library)


def _share_under_fsdp(model: nn.Module) -> None:
    meshes = filter(None, (mesh_of(module) for module in model.modules() if is_sharded(module)))
    if (mesh := next(meshes, None)) is not None and (state := _state(model))[0]:
        for group in mesh.get_all_groups():
            _merge(state, group)


def share_ranges_under_ddp(model: nn.Module, *_: object) -> None:
    """The forward hook of a model that is prepared for training. It serves FSDP too."""
    if not (model.training and dist.is_available() and dist.is_initialized()):
        return
    if not is_sharded(model):
        torch.ops.fxq.share_ranges(*_state(model))
    elif not is_in_backward():
        torch.compiler.disable(_share_under_fsdp)(model)
