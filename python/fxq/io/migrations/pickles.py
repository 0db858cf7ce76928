"""Opens the first release's pickles, which name classes and functions by where they were then.

`_MOVED` is the one table. Pickle imports each name's module, so a finder makes up an old module
when it is asked for one.
"""

import importlib.abc
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from fxq.formats.int4 import Int4Format
from fxq.formats.int8 import Int8Format
from fxq.formats.tuning import Tuning
from fxq.io.migrations.modules import default_format, upgrade_graph, upgrade_module
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.io.values import Entry
from fxq.ir.ops import op_of
from fxq.ir.plan import ModelPlan
from fxq.ir.weights import Route, WeightUse
from fxq.nn.quantized.base import Int8Module
from fxq.nn.quantized.recurrent import matrices_of
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.ops.weight_calls import Role
from fxq.passes.plan.weights import table_of_graphs
from fxq.paths import join
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.serialize import NodeRecord
from fxq.runtime.state import ATTRIBUTE, State, plan_of, upgrades

# The `_fxq_*` attributes, and the field of `State` that each became.
_FIELDS = {
    **{name: name for name in ("scope", "architecture", "model_plan", "plan", "home")},
    **{name: name for name in ("preserved", "quant_type", "saw_data")},
    "installed": "is_installed",
    "premises": "guards",
    "mode": "thawed_mode",
}


def _gather_state(module: nn.Module) -> None:
    names = [name for name in _FIELDS if f"_fxq_{name}" in vars(module)]
    if names:
        state = vars(module).setdefault(ATTRIBUTE, State())
        vars(state).update({_FIELDS[name]: vars(module).pop(f"_fxq_{name}") for name in names})
        if "model_plan" in names:
            _fill_weight_table(module, state.model_plan)


def _fill_weight_table(model: nn.Module, whole: ModelPlan) -> None:
    whole.weights = table_of_graphs(model)
    for _, graph in graphs_in(model):
        nodes = {node.name: node for node in graph.graph.nodes}
        for step in plan_of(graph).steps if not whole.is_converted else ():
            if step.weight and (op := op_of(graph, nodes[step.nodes[0]])):
                step.weight.role = Role(op.type.kind.name.lower())
                step.weight.inputs_first = op.type.transposed
    for old in vars(whole).pop("loose"):
        how = {"role": old.role, "inputs_first": old.inputs_first, "path": old.paths[0]}
        whole.weights.add(replace(old.plan, route=Route.FUNCTIONAL, **how))
    for place, module in model.named_modules():
        if use := vars(module).pop("_fxq_recurrent", None):
            for path in (join(place, name) for name in matrices_of(module)):
                whole.weights.add(replace(use, route=Route.RECURRENT, path=path))


def _upgrade_use(use: WeightUse, old: Entry) -> None:
    size, int8 = old.pop("group_size"), Int8Format(old.pop("factory"), old.pop("pair_limit"))
    role = Role.TABLE if old.pop("is_embedding") else Role.LINEAR
    vars(use).update(old, route=Route.GRAPH, role=role, format=Int4Format(size) if size else int8)


def _upgrade_tuning(tuning: Tuning, old: Entry) -> None:
    qparams, qdata, checksum = old.pop("steps"), old.pop("codes"), old.pop("checksum")
    vars(tuning).update(old, qparams=qparams, qdata=qdata, checksum=checksum if qparams else None)


def _upgrade_graph(module: GraphModule, old: tuple[Entry, list[NodeRecord]]) -> None:
    module.__setstate__(old)
    module.graph = upgrade_graph(module.graph)
    _gather_state(module)
    accept_old_state_dicts(module)


def _upgrade_layer(module: nn.Module, old: Entry) -> None:
    module.__setstate__(old)
    upgrade_module(module)
    if isinstance(module, WeightOnly):
        module.set_format(default_format(module))


def _upgrading(cls: type, upgrade: Callable[[object, object], None]) -> type:
    """A class for pickle to call. It makes a `cls`, whose stored state goes through `upgrade`."""

    def new(_: type, *arguments: object) -> object:
        made = cls(*arguments) if arguments else object.__new__(cls)

        def set_state(old: object) -> None:
            del vars(made)["__setstate__"]
            upgrade(made, old)

        vars(made)["__setstate__"] = set_state
        return made

    return type(cls.__name__, (), {"__new__": new})


# For each old module, the modules that have its names now. `old:new` is a name that has changed.
_MOVED: dict[str, dict[str, str]] = {
    "fxq.accuracy.comparison": {"fxq.analysis.comparison": "Comparison LayerComparison"},
    "fxq.accuracy.page": {"fxq.analysis.page": "Histogram"},
    "fxq.compat.quantizer": {"fxq.api.quantizer": "Quantizer _Pending"},
    "fxq.improving": {"fxq.api.analysis": "Tuned"},
    "fxq.nn.experts": {"fxq.nn.quantized.experts": "Experts"},
    "fxq.nn.facts": {
        "fxq.ir.metadata": "Effect Facts:NodeMeta TensorFacts:TensorMeta "
        "_restore_scope:restore_scope"
    },
    "fxq.nn.finishing": {"fxq.io.foreign": "refuse_save_pretrained"},
    "fxq.nn.graph_module": {
        "fxq.runtime.graph_module": "GraphModule",
        "fxq.runtime.namespace": "Namespace",
    },
    "fxq.nn.guards": {
        "fxq.ir.input_guards": "expect_tensor expect_given expect_rank expect_dtype expect_codes "
        "expect_constant expect_type expect_length expect_keywords"
    },
    "fxq.nn.int8": {
        "fxq.nn.quantized.edges": "Dequantize NormQuantize Quantize",
        "fxq.nn.quantized.elementwise": "Int8Add Int8Cat Int8Clamp Int8Lookup Int8Mul Int8Pad",
    },
    "fxq.nn.layers": {
        "fxq.nn.quantized.layers": "Int8Conv Int8Linear LiveWeights",
        "fxq.ops.geometry": "output_padding_for",
    },
    "fxq.nn.premises": {"fxq.runtime.guards": "Premise:ModuleGuard"},
    "fxq.nn.qat": {
        "fxq.ops.vocabulary": "batch_norm_of",
        "fxq.io.migrations.modules": "warn_of_bypass",
    },
    "fxq.nn.range_guards": {
        "fxq.nn.quantized.edges": "CheckedQuantize:Quantize FittedQuantize:Quantize"
    },
    "fxq.nn.recurrent": {"fxq.nn.quantized.recurrent": "Direction Int8GRU Int8LSTM"},
    "fxq.nn.reference": {"fxq.nn.reference": "RoundRows:RoundPerToken"},
    "fxq.nn.resampling": {
        "fxq.nn.quantized.resampling": "Int8AdaptiveAvgPool Int8AdaptiveMaxPool Int8AvgPool "
        "Int8MaxPool Int8Mean Int8Upsample"
    },
    "fxq.nn.scripting": {"fxq.runtime.scripting": "_scriptable_copy"},
    "fxq.nn.serialize": {"fxq.runtime.serialize": "FunctionName NodeName NodeRecord"},
    "fxq.nn.stand_in": {"fxq.nn.quantized.tensor_subclass": "DequantizedWeight StoredBias"},
    "fxq.nn.weight_only": {"fxq.nn.quantized.weight_only": "WeightOnlyEmbedding WeightOnlyLinear"},
    "fxq.nn.weight_use": {"fxq.ops.weight_calls": "Role"},
    "fxq.passes.custom_modules": {"fxq.passes.prepare.custom_modules": "_observe_output"},
    "fxq.passes.observe": {"fxq.passes.prepare.observe": "_note_data"},
    "fxq.passes.plan": {
        "fxq.ir.plan": "Arrival Departure Edge LayerReport ModelPlan Plan Step",
        "types": "LooseWeight:SimpleNamespace",
        "fxq.ir.weights": "WeightPlan:WeightUse",
    },
    "fxq.passes.tuning": {"fxq.formats.tuning": "Steps:WeightQParams Tuning"},
    "fxq.report": {"fxq.analysis.summary": "Summary"},
    "fxq.training": {"fxq.runtime.training": "_freeze_as_loaded _remember_mode"},
}
_UPGRADES: dict[type, Callable[[Any, Any], None]] = {
    WeightUse: _upgrade_use,
    Tuning: _upgrade_tuning,
    GraphModule: _upgrade_graph,
    Int8Module: _upgrade_layer,
}


def find_moved(old_module: str, name: str) -> object:
    for home, names in _MOVED.get(old_module, {}).items():
        for old, _, new in (entry.partition(":") for entry in names.split()):
            if old == name:
                found = getattr(importlib.import_module(home), new or old)
                fitting = (
                    f for cls, f in _UPGRADES.items() if cls in getattr(found, "__mro__", ())
                )
                return _upgrading(found, upgrade) if (upgrade := next(fitting, None)) else found
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        is_old = any(f"{old}.".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(find_moved, module.__name__)


def accept_old_pickles() -> None:
    """Installs the table. Call it last, since some old module paths have a new use."""
    upgrades.append(_gather_state)
    sys.meta_path.append(finder := _Finder())
    for name in _MOVED.keys() & sys.modules.keys():
        finder.exec_module(sys.modules[name])
