"""Builds a converted model from a description. Nothing is traced, and the model does not run."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxq._torch import (
    buffers_of,
    children_of,
    parameters_of,
    set_members,
    transient_of,
)
from fxq.capture.adapters import adapt_again
from fxq.capture.architecture import HAS_LAZY_HOOKS, architecture_of, conflicts, count_hooks, record
from fxq.capture.computed_weights import bake_weight_hooks
from fxq.capture.copying import make_ready
from fxq.errors import FileError, warn
from fxq.io import kinds
from fxq.io.allowed import Functions
from fxq.io.configs import restore_configs
from fxq.io.graphs import build_graph, build_outline, is_member_name
from fxq.io.migrations.modules import upgrade_graph, upgrade_module
from fxq.io.values import Entry, decode, require
from fxq.ir.metadata import Scope
from fxq.ir.plan import LayerReport, ModelPlan, Outcome, Plan
from fxq.nn.quantized.recurrent import become_int8
from fxq.nn.quantized.tensor_subclass import DequantizedWeight, FreedWeight, StoredBias
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.observers.reading import Mode
from fxq.paths import where
from fxq.runtime.graph_module import GraphModule, install, uninstall
from fxq.runtime.guards import guards_of
from fxq.runtime.namespace import Namespace
from fxq.runtime.settling import recompiled
from fxq.runtime.state import attach_state, scope_of, state_of

_RESERVED = frozenset(dir(nn.Module()))
_SHOWN = 3  # differences


def _listed(differences: list[str]) -> str:
    rest = len(differences) - _SHOWN
    return "; ".join(differences[:_SHOWN]) + (f"; and {rest} more" if rest > 0 else "")


def _has_text(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_has_text, value)) if isinstance(value, list | tuple) else isinstance(value, str)


def _members(entry: Entry, key: str) -> dict[str, Any]:
    members = entry.get(key, {})
    for name in members:
        require(is_member_name(name), f"{name!r:.60} cannot name a member of a module")
    return members


def _view(host: nn.Module, graph: fx.Graph, scope: Scope, entry: Entry) -> GraphModule:
    inlined, reads = {host.get_submodule(path) for path in entry["inlined"]}, None
    if "reads" in entry:
        reads = {host.get_submodule(path): dict(names) for path, names in entry["reads"].items()}
    view = GraphModule.view_of(guards := guards_of(host, inlined, reads), graph, scope)
    if "outline" in entry:
        outline = build_outline(entry["outline"], {guard.path for guard in guards})
        require({*(entry["rooms"] or ())} <= {g.path for g in guards}, "a room is no module")
        state_of(view).outline, state_of(view).rooms = outline, entry["rooms"]
    return view


class _Reader:
    def __init__(
        self, skeleton: nn.Module, tensors: dict[str, Tensor], trusted: Iterable[Any]
    ) -> None:
        self.floats = dict(skeleton.named_modules(remove_duplicate=False))
        self.functions, self.tensors = Functions(skeleton, trusted), tensors
        self.modules: list[nn.Module] = []
        self.differences: list[str] = []
        self._taken: set[nn.Module] = set()
        self._made: dict[str, Tensor] = {}

    def _module(self, index: Any) -> nn.Module:
        require(type(index) is int and 0 <= index < len(self.modules), "a module is out of order")
        return self.modules[index]

    def _make(self, kind: str, content: Any) -> Tensor | None:
        if kind in ("tensor", "parameter"):
            tensor, order = self.tensors[content[0]], content[1]
            tensor = (
                tensor.permute([order.index(d) for d in range(len(order))]) if order else tensor
            )
            return nn.Parameter(tensor, False) if kind == "parameter" else tensor
        if kind == "freed":
            return FreedWeight(*decode(content))
        if kind not in ("weight", "bias"):
            return None
        layer = self._module(content[0])
        require(isinstance(layer, WeightedLayer), "a weight stands for no layer")
        return StoredBias(layer) if kind == "bias" else DequantizedWeight(layer, *content[1:])

    def _tensor(self, kind: str, content: Any) -> object:
        """What is tied is made once."""
        key = f"{kind}{content}"
        if key not in self._made and (made := self._make(kind, content)) is not None:
            self._made[key] = made
        return self._made.get(key)

    def _tensors(self, entry: Entry, key: str, cls: type = Tensor) -> dict[str, Any]:
        values = {k: decode(v, self._tensor) for k, v in _members(entry, key).items()}
        require(all(v is None or isinstance(v, cls) for v in values.values()), f"bad {key}")
        return values

    def _scope(self, path: str) -> Scope:
        return Scope(path, scope_of(self.floats[path]).module_type)

    def _float(self, path: str, name: str) -> nn.Module:
        module = self.floats.get(path)
        if name in ("Int8LSTM", "Int8GRU") and type(module) in (nn.LSTM, nn.GRU):
            become_int8(module)
        if module is not None and type(module).__name__ == name and module not in self._taken:
            self._taken.add(module)
            uninstall(module)  # it may be the result of fuse_fx
            return module
        if name in kinds.STOCK:
            return kinds.empty(kinds.STOCK[name])
        found = f"a {type(module).__name__}" if module is not None else "nothing"
        raise FileError(
            f"The file has a {name} of your own at {where(path)}, where this model has {found}. "
            "A custom quantized module has to be in the model that fxq.load is given."
        )

    def _script(self, entry: Entry) -> nn.Module:
        module = self.floats[entry["path"]]
        state = {
            name: decode(value, self._tensor) for name, value in entry.get("tensors", {}).items()
        }
        require(isinstance(module, torch.jit.ScriptModule), "a TorchScript module is missing")
        module.load_state_dict(state)
        return module

    def _shell(self, entry: Entry, engine: str, debug: bool) -> nn.Module:
        kind, path = entry["kind"], entry["path"]
        if kind == "float":
            return self._float(path, entry["class"])
        if kind == "namespace":
            return Namespace(self._scope(path) if path in self.floats else None)
        if kind == "graph":
            return GraphModule.with_attributes_of(self.floats[path], self._scope(path))
        return kinds.build(kind, entry["options"], engine, debug)

    def _restore_attributes(self, module: nn.Module, entry: Entry) -> None:
        values = {k: decode(v) for k, v in _members(entry, "settings").items()}
        is_stock = type(module).__module__.startswith("torch.nn.")
        values |= {k: decode(v, self._tensor) for k, v in _members(entry, "tensors").items()}
        for name, value in values.items():
            is_code = callable(getattr(type(module), name, None))
            is_ours = name in _RESERVED or name.startswith("_fxq") or kinds.is_own(module)
            require(not (is_code or is_ours), f"the attribute {name!r:.60} cannot be set")
            if (is_stock or not _has_text(value)) and name != HAS_LAZY_HOOKS:
                vars(module)[name] = value

    def _fill(self, module: nn.Module, entry: Entry) -> None:
        if entry.get("hooks", 0) < count_hooks(module):  # convert has baked them, after training
            bake_weight_hooks(module)
        children = _members(entry, "children").items()
        modules = {k: None if at is None else self._module(at) for k, at in children}
        parameters = parameters_of(module)
        if not kinds.is_own(module):
            parameters = self._tensors(entry, "parameters", nn.Parameter)
        set_members(module, modules, parameters, self._tensors(entry, "buffers"))
        transient_of(module).clear()
        transient_of(module).update(entry.get("transient", ()))
        for name in (*children_of(module), *buffers_of(module), *parameters_of(module)):
            require(name not in _RESERVED, f"{name!r} cannot name a member of a module")
            if not kinds.is_own(module) or name == "hr":
                vars(module).pop(name, None)
        self._restore_attributes(module, entry)
        if kinds.is_own(module):
            upgrade_module(module)
        module.training = bool(entry.get("training"))
        if (now := count_hooks(module)) != (was := entry.get("hooks", 0)):
            self.differences.append(f"{where(entry['path'])} has {now} hooks here, and had {was}")

    def _add_graph(self, module: nn.Module, entry: Entry) -> None:
        constants = self._tensors(entry["graph"], "constants")
        require(all(name.startswith("_fxq_constant") for name in constants), "bad constants")
        graph = build_graph(entry["graph"]["nodes"], module, constants, self.functions)
        upgrade_graph(graph)
        if isinstance(module, GraphModule):
            result, module.graph = module, graph
            for name in entry.get("preserved", ()):
                require(all(map(is_member_name, name.split("."))), f"{name!r:.60} is no name")
                if "." not in name and not hasattr(module, name):
                    module.preserve(self.floats[entry["path"]], name)
                else:
                    state_of(module).preserved.append(name)
        else:
            install(result := _view(module, graph, self._scope(entry["path"]), entry["graph"]))
        vars(result).update(constants)
        state_of(result).plan = Plan(is_lowered=True)

    def add(self, entry: Entry, engine: str, debug: bool) -> None:
        if entry["kind"] == "script":
            self.modules.append(self._script(entry))
            return
        module = self._shell(entry, engine, debug)
        self._fill(module, entry)
        if "graph" in entry or entry["kind"] == "graph":
            self._add_graph(module, entry)
        self.modules.append(module)


def read_summary(description: Entry, engine: str = "") -> ModelPlan:
    def report(values: Entry) -> LayerReport:
        layer = LayerReport(**{**values, "mode": Mode(values["mode"])})
        blank = LayerReport("", "", 0, reason="" if layer.reason else None)
        kinds_agree = (
            type(getattr(layer, f.name)) is type(getattr(blank, f.name)) for f in fields(layer)
        )
        require(all(kinds_agree), "the summary has a value of the wrong type")
        return layer

    summary = description["summary"]
    layers, notes = list(map(report, summary["layers"])), list(map(str, summary["notes"]))
    whole = ModelPlan({}, {}, {}, layers, engine=engine, is_converted=True, notes=notes)
    if summary.get("error") is not None:
        whole.outcome = Outcome(float(summary["error"]), False)
    return whole


def _skeleton(hollow: nn.Module, saved: Entry, configs: Entry) -> tuple[nn.Module, list[str]]:
    """Makes the float model what capture would have found."""
    model = make_ready(hollow, saved["trainable"])
    found = list(conflicts(saved, architecture_of(model), model))
    if fatal := [*(text for is_fatal, text in found if is_fatal), *restore_configs(model, configs)]:
        raise FileError(
            f"The file is for another architecture: {_listed(fatal)}. Build the float model as "
            "the one that was quantized was built."
        )
    return adapt_again(model, saved["adapted"]), [text for _, text in found]


def build_model(
    description: Entry,
    tensors: dict[str, Tensor],
    hollow: nn.Module,
    engine: str,
    debug: bool,
    trusted: Iterable[Any],
) -> nn.Module:
    """Builds it out of the modules of `hollow`, which is a float model that needs no weights."""
    saved = description["architecture"]
    skeleton, differences = _skeleton(hollow, saved, description.get("configs", {}))
    reader = _Reader(skeleton, tensors, trusted)
    for entry in description["modules"]:
        reader.add(entry, engine, debug)
    model = recompiled(reader.modules[-1])
    record(model, saved, saved["trainable"], saved["adapted"])
    attach_state(model).model_plan = read_summary(description, "debug" if debug else engine)
    if differences := list(dict.fromkeys([*differences, *reader.differences])):
        warn(
            f"This model differs from the one that was saved: {_listed(differences)}. Numbers are "
            "restored from the file, but hooks are not."
        )
    return model
