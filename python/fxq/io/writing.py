"""Describes a converted model: a table of modules, each after all that it refers to."""

import contextlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import (
    Dropout,
    buffers_of,
    children_of,
    parameters_of,
    transient_of,
    tree_leaves,
)
from fxq.capture.architecture import architecture_of, count_hooks
from fxq.errors import FileError
from fxq.io import kinds
from fxq.io.configs import describe_configs
from fxq.io.graphs import describe_graph, describe_outline, is_member_name
from fxq.io.values import Entry, Malformed, encode
from fxq.ir.metadata import TensorMeta
from fxq.ir.plan import LayerReport
from fxq.nn.quantized.tensor_subclass import DequantizedWeight, FreedWeight, StoredBias
from fxq.paths import join, where
from fxq.runtime.graph_module import GraphModule, installed_graph, used_paths
from fxq.runtime.guards import is_plain
from fxq.runtime.namespace import Namespace
from fxq.runtime.state import state_of

_BOOKKEEPING = frozenset(vars(nn.Module()))


def _attributes(module: nn.Module) -> dict[str, object]:
    own = (name for name in vars(module) if name not in _BOOKKEEPING and is_member_name(name))
    return {name: vars(module)[name] for name in own if not name.startswith("_fxq")}


def _is_setting(module: nn.Module, value: object) -> bool:
    if type(module).__module__.startswith("torch.nn."):
        return is_plain(tuple(value) if type(value) is list else value)
    # Text could name code, to a class that we know nothing of.
    return is_plain(value) and not any(isinstance(leaf, str) for leaf in tree_leaves(value))


class _Writer:
    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self.modules: list[Entry] = []
        self.tensors: dict[str, Tensor] = {}
        self._indexes: dict[nn.Module, int] = {}
        self._known: dict[Any, list[Any]] = {}

    def _stored(self, tensor: Tensor, name: str) -> list[object]:
        """Stores a tensor once, however it is tied. Returns its key and its memory order."""
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if not is_dense or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_quantized:
            raise FileError(f"{name!r} is not a plain, dense tensor.")
        identity = (
            tensor.device,
            tensor.data_ptr() if tensor.is_cpu else id(tensor),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
        )
        if identity not in self._known:
            order = list(TensorMeta.of(tensor).dim_order)
            data = tensor.detach().cpu().resolve_conj().resolve_neg()
            data = (data.permute(order) if order else data).contiguous()
            while name in self.tensors:
                name += "+"
            # safetensors takes no two tensors from one storage.
            is_part = data.untyped_storage().nbytes() != data.nbytes
            is_taken = self._known.setdefault(data.data_ptr(), [name]) != [name]
            self.tensors[name] = data.clone() if is_part or is_taken else data
            self._known[identity] = [name, order]
        return self._known[identity]

    def _value(self, value: object, name: str) -> object:
        def other(item: object) -> object:
            if isinstance(item, DequantizedWeight):
                return {
                    "weight": [
                        self.add(item.layer, self._paths.get(item.layer, name)),
                        item.unfolds,
                        item.is_flipped,
                    ]
                }
            if isinstance(item, FreedWeight):
                return {"freed": encode([item.shape, item.dtype])}
            if isinstance(item, StoredBias):
                return {"bias": [self.add(item.layer, self._paths.get(item.layer, name))]}
            kind = "parameter" if isinstance(item, nn.Parameter) else "tensor"
            return {kind: self._stored(item, name)} if isinstance(item, Tensor) else None

        return encode(value, other)

    def _values(self, values: Mapping[str, object], path: str) -> dict[str, object]:
        return {name: self._value(value, join(path, name)) for name, value in values.items()}

    def _state_of_the_users(self, module: nn.Module, path: str) -> Entry:
        settings, tensors = {}, {}
        for name, value in _attributes(module).items():
            if isinstance(value, Tensor):
                tensors[name] = self._value(value, join(path, name))
            elif _is_setting(module, value):
                settings[name] = encode(value)
            elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                with contextlib.suppress(FileError):  # then it is the float model's to provide
                    tensors[name] = self._value(value, join(path, name))
        parameters = self._values(parameters_of(module), path)
        return {"settings": settings, "tensors": tensors, "parameters": parameters}

    def _graph(self, graph: GraphModule, path: str) -> Entry:
        names = {name for name in used_paths(graph.graph) if name.startswith("_fxq_constant")}
        constants = self._values({name: getattr(graph, name) for name in sorted(names)}, path)
        try:
            nodes = describe_graph(graph.graph)
        except (Malformed, FileError) as error:
            raise FileError(
                f"The graph of {where(path)} cannot be saved: {str(error).rstrip('.')}. Keep the "
                "module with that call out of the graph, with set_non_traceable_module_names."
            ) from error
        state = state_of(graph)
        inlined = [guard.path for guard in state.guards if guard.is_bypassed]
        entry = {"nodes": nodes, "constants": constants, "inlined": inlined}
        if state.outline is None:
            return entry
        reads = {guard.path: dict(sorted((guard.reads or {}).items())) for guard in state.guards}
        return entry | {
            "outline": describe_outline(state.outline),
            "reads": reads,
            "rooms": state.rooms,
        }

    def _entry(self, module: nn.Module, path: str) -> Entry:
        if isinstance(module, torch.jit.ScriptModule):
            return {
                "kind": "script",
                "path": path,
                "tensors": self._values(module.state_dict(), path),
            }
        entry: Entry = {"kind": "float", "path": path, "hooks": count_hooks(module)}
        if kinds.is_own(module):
            entry |= {"kind": type(module).__name__, "options": kinds.options_of(module)}
        else:
            entry |= self._state_of_the_users(module, path)
        if isinstance(module, GraphModule):
            entry |= {"kind": "graph", "preserved": state_of(module).preserved}
            entry["settings"] = {k: v for k, v in entry["settings"].items() if k[0] != "_"}
        elif isinstance(module, Namespace):
            entry["kind"] = "namespace"
        elif entry["kind"] == "float":
            entry["class"] = type(module).__name__
        members = (*children_of(module), *parameters_of(module), *buffers_of(module))
        for name in (name for name in members if not is_member_name(name)):
            raise FileError(f"{where(path)} has a member {name!r}. A file cannot hold that name.")
        entry["children"] = {
            name: None if child is None else self.add(child, join(path, name))
            for name, child in children_of(module).items()
        }
        entry["buffers"] = self._values(buffers_of(module), path)
        entry["training"] = module.training and isinstance(module, Dropout)
        entry["transient"] = sorted(transient_of(module))
        graph = module if isinstance(module, GraphModule) else installed_graph(module)
        return entry if graph is None else {**entry, "graph": self._graph(graph, path)}

    def add(self, module: nn.Module, path: str) -> int:
        if module not in self._indexes:
            entry = self._entry(module, path)
            self._indexes[module] = len(self.modules)
            self.modules.append({k: v for k, v in entry.items() if v or k in ("path", "options")})
        return self._indexes[module]


def describe_summary(reports: list[LayerReport], notes: list[str], error: float | None) -> Entry:
    layers = [{**asdict(layer), "mode": layer.mode.value} for layer in reports]
    error = error and min(error, 1e30)  # JSON has no infinity
    return {"layers": layers, "notes": notes, "error": error}


def describe_model(model: nn.Module, summary: Entry) -> tuple[Entry, dict[str, Tensor]]:
    writer = _Writer(model)
    writer.add(model, "")
    description = {
        "architecture": architecture_of(model),
        "configs": describe_configs(model),
        "modules": writer.modules,
        "summary": summary,
    }
    return {key: part for key, part in description.items() if part}, writer.tensors
