"""Lets a model whose tensors are meta or sharded be captured, with no more memory than its largest.

A graph reads each tensor by name as it runs, so any of the same shape serves while it is traced.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxq._torch import (
    buffers_of,
    fsdp_class,
    hooks_of,
    is_sharded,
    parameters_of,
    pre_hooks_of,
    tree_leaves,
    tree_map_only,
)
from fxq.capture.adapters import adaptable_in
from fxq.capture.copying import restored_on_failure
from fxq.errors import CaptureError
from fxq.paths import fetch, where
from fxq.tracking.calls import Call


def _hollow_tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {path: t for path, t in named if t.is_meta or hasattr(t, "device_mesh")}


def _put(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    for path, tensor in tensors.items():
        place, _, name = path.rpartition(".")
        owner = fetch(model, place)
        (buffers_of if name in buffers_of(owner) else parameters_of)(owner)[name] = tensor


def _stand_ins(tensors: list[Tensor], device: torch.device) -> dict[int, Tensor]:
    """All the matrices of one dtype are views of the same random numbers."""
    chance, found = torch.Generator().manual_seed(0), {}
    pools = {}
    for dtype in {t.dtype for t in tensors if t.is_floating_point()}:
        size = max(t.numel() for t in tensors if t.dtype == dtype)
        pool = torch.empty(size, dtype=dtype, device="cpu").normal_(0, 0.02, generator=chance)
        pools[dtype] = pool.to(device)
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.dim() > 1:
            value = pools[tensor.dtype][: tensor.numel()].view(tensor.shape).detach()
        else:
            fill = int(tensor.is_floating_point() or tensor.dtype == torch.bool)
            value = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        found[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
    return found


@contextlib.contextmanager
def _without_fsdp(model: nn.Module) -> Iterator[None]:
    """Takes off FSDP's classes and hooks, so that no run gathers anything."""
    sharded = [module for module in model.modules() if is_sharded(module)]
    for path in adaptable_in(model) if sharded else ():
        raise CaptureError(
            f"fxq has to replace {where(path)}, which FSDP would not follow. Call prepare_qat_fx "
            "first, on the meta device if need be, and fully_shard on its result."
        )
    tables = [table(module) for module in sharded for table in (pre_hooks_of, hooks_of)]
    theirs = [
        {
            key: hook
            for key, hook in table.items()
            if hook.__module__.startswith("torch.distributed")
        }
        for table in tables
    ]
    classes = {module: type(module) for module in sharded}
    for module in sharded:
        module.reshard()  # type: ignore[operator]
        object.__setattr__(module, "__class__", type(module).__bases__[-1])
    for table, hooks in zip(tables, theirs, strict=True):
        for key in hooks:
            del table[key]
    try:
        yield
    finally:
        for module, cls in classes.items():
            object.__setattr__(module, "__class__", fsdp_class(cls, type(module)))
        for table, hooks in zip(tables, theirs, strict=True):
            ours = dict(table)
            table.clear()
            table.update(hooks | ours)


@contextlib.contextmanager
def standing_in(model: nn.Module, example: Call) -> Iterator[Call]:
    """Gives a model, and the example that it yields, real tensors for as long as it lasts."""
    with _without_fsdp(model):
        if not (hollow := _hollow_tensors(model)):
            yield example
            return
        given = [t for t in tree_leaves((example.args, example.kwargs)) if isinstance(t, Tensor)]
        devices = (t.device for t in (*given, *hollow.values()) if not t.is_meta)
        made = _stand_ins([*hollow.values(), *given], next(devices, torch.device("cpu")))
        with restored_on_failure(model):
            _put(model, {path: made[id(tensor)] for path, tensor in hollow.items()})
            arguments = example.args, example.kwargs
            yield Call(*tree_map_only(Tensor, lambda t: made[id(t)] if t.is_meta else t, arguments))
        _put(model, hollow)


def is_in_place_only(model: nn.Module) -> bool:
    """Whether FSDP has any of it, and so forbids a copy."""
    return any(map(is_sharded, model.modules()))
