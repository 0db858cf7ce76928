"""Takes a model out of accelerate's hands. What is on disk is mapped, and so stays there."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of, parameters_of
from fxq.capture.copying import deep_copy
from fxq.io.shards import StoredTensor, stored_in
from fxq.ops.paging import spilled
from fxq.paths import join

_HOOK = "_hf_hook"


def _hooks_of(module: nn.Module) -> list[Any]:
    hook = vars(module).get(_HOOK)
    found = [] if hook is None else getattr(hook, "hooks", [hook])
    return [each for each in found if hasattr(each, "execution_device")]


def is_offloaded(model: nn.Module) -> bool:
    return any(map(_hooks_of, model.modules()))


def execution_device(model: nn.Module) -> torch.device:
    """The first accelerator on which a part of the model runs, or else the CPU."""
    found = (hook.execution_device for module in model.modules() for hook in _hooks_of(module))
    devices = (torch.device(device) for device in found if device is not None)
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def offloaded_copy(model: nn.Module) -> nn.Module:
    """A copy that shares the hooks, through which its weights can still be found."""
    hooks = [vars(module)[_HOOK] for module in model.modules() if _HOOK in vars(module)]
    away = {id(p): p for p in model.parameters() if not (p.is_cpu or p.is_meta)}
    return deep_copy(model, known={id(hook): hook for hook in hooks} | away)


class _Sources:
    """Where the offloaded tensors are. Those from one place are tied."""

    def __init__(self) -> None:
        self._files: dict[str, dict[str, StoredTensor]] = {}
        self._found: dict[object, Tensor] = {}

    def _place(self, weights: Any, name: str, like: Tensor) -> StoredTensor | None:
        while hasattr(weights, "dataset"):
            weights, name = weights.dataset, weights.prefix + name
        entry = getattr(weights, "index", {}).get(name)
        if entry is None or name in weights.state_dict:
            return None
        if path := entry.get("safetensors_file"):
            if path not in self._files:
                self._files[path] = stored_in(Path(path))
            return self._files[path][entry.get("weight_name", name)]
        dtype = getattr(torch, entry["dtype"])
        return StoredTensor(Path(weights.save_folder, f"{name}.dat"), 0, dtype, (*like.shape,))

    def tensor(self, weights: Any, name: str, like: Tensor) -> Tensor:
        place = self._place(weights, name, like)
        value = place.mapped() if place else weights[name]
        key = place or (value.data_ptr(), value.shape, value.stride())
        if key not in self._found:
            is_usable = value.is_cpu and value.dtype == like.dtype
            value = value if is_usable else spilled(value.to(like.dtype))
            value = value.clone() if not place and value.dim() < 2 else value
            self._found[key] = _as(like, value)
        return self._found[key]

    def from_accelerator(self, tensor: Tensor) -> Tensor:
        """Host memory may have no room for it."""
        if tensor not in self._found:
            self._found[tensor] = _as(tensor, spilled(tensor))
        return self._found[tensor]


def _as(like: Tensor, value: Tensor) -> Tensor:
    return nn.Parameter(value, False) if isinstance(like, nn.Parameter) else value


def _members(module: nn.Module, is_deep: bool) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, inner in module.named_modules() if is_deep else [("", module)]:
        for table in (parameters_of(inner), buffers_of(inner)):
            yield from ((join(path, k), table, k) for k, v in table.items() if v is not None)


def take_over(model: nn.Module) -> None:
    """Leaves a plain model on the CPU. It changes only the modules' own tables."""
    sources = _Sources()
    for module in model.modules():
        for hook in (hook for hook in _hooks_of(module) if getattr(hook, "offload", False)):
            for path, table, name in _members(module, hook.place_submodules):
                if table[name].is_meta:
                    table[name] = sources.tensor(hook.weights_map, path, table[name])
    for _, table, name in _members(model, True):
        if not (table[name].is_cpu or table[name].is_meta):
            table[name] = sources.from_accelerator(table[name])
    for module in model.modules():
        own = vars(module)
        if _hooks_of(module):
            del own[_HOOK], own["forward"]
            if (
                getattr(old := own.pop("_old_forward"), "__func__", None)
                is not type(module).forward
            ):
                own["forward"] = old
        # These refuse to move the model.
        wrappers = [
            k
            for k in ("to", "cuda", "xpu", "npu", "mlu", "musa", "sdaa")
            if hasattr(own.get(k), "__wrapped__")
        ]
        for name in (*wrappers, "hf_device_map"):
            own.pop(name, None)
