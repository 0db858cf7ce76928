"""Looking inside a prepared or converted model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from fxq.capture.model import Survey
from fxq.config.qconfig import QConfig
from fxq.errors import ConfigError
from fxq.nn.deferred import check_built
from fxq.nn.facts import Facts, Scope, facts_of
from fxq.nn.graph_module import GraphModule, graphs_in, installed_graph, join
from fxq.passes.calibrated import observers_of, skipped_by
from fxq.passes.plan import LayerReport
from fxq.passes.recurrent import recurrent_plan


def _all_facts(model: nn.Module) -> Iterator[tuple[str, Facts]]:
    check_built(model)
    graphs = list(graphs_in(model)) if isinstance(model, nn.Module) else []
    if not graphs and not hasattr(model, "_fxq_survey"):
        raise ConfigError(
            f"This {type(model).__name__} has no fxq graph. Pass the result of prepare_fx, "
            "convert_fx or fuse_fx."
        )
    is_one_graph = isinstance(model, GraphModule) or installed_graph(model)
    for path, graph_module in graphs[:1] if is_one_graph else graphs:
        for node in graph_module.graph.nodes:
            if "fxq" in node.meta:
                yield join(path, node.name), facts_of(node)


def scope_map(gm: nn.Module) -> dict[str, Scope]:
    """For each node's name, the module whose `forward` holds it.

    If the root kept its Python forward, names start with the path of the module that has the graph.
    """
    return {name: facts.scope for name, facts in _all_facts(gm)}


def qconfig_map(gm: nn.Module) -> dict[str, QConfig | None]:
    """For each node's name, the qconfig that the mapping gave it."""
    return {name: facts.qconfig for name, facts in _all_facts(gm)}


@dataclass(frozen=True, repr=False)
class Summary:
    """What runs in int8 and what does not. Print it."""

    _layers: list[LayerReport]
    _notes: list[str]

    @property
    def int8_mac_fraction(self) -> float:
        """The share of the example's multiply-accumulates with weights that run in int8."""
        total = sum(layer.macs for layer in self._layers)
        return sum(layer.macs for layer in self._layers if not layer.reason) / max(total, 1)

    def _has_int8(self) -> bool:
        return any(not layer.reason for layer in self._layers)

    def __repr__(self) -> str:
        rows = [("layer", "op", "runs in", "writes", "MACs", "")]
        for layer in self._layers:
            mode = "float" if layer.reason else "int8 dynamic" if layer.is_dynamic else "int8"
            cells = (layer.path or "(model)", layer.pattern, mode, layer.output, f"{layer.macs:,}")
            rows.append((*cells, layer.reason or ""))
        widths = [max(len(row[i]) for row in rows) for i in range(5)]
        formats = [f"{{:{'>' if i == 4 else '<'}{width}}}" for i, width in enumerate(widths)]
        lines = ["  ".join([*formats, "{}"]).format(*row).rstrip() for row in rows]
        total = f"{self.int8_mac_fraction:.1%} of MACs run in int8."
        return "\n".join([*lines, total, *self._notes])


def _layers(survey: Survey, graphs: list[GraphModule], model: nn.Module) -> Iterator[LayerReport]:
    by_path: dict[str, list[LayerReport]] = defaultdict(list)
    for layer in (layer for graph in graphs for layer in graph._fxq_plan.layers):
        by_path[layer.path].append(layer)
    for module in model.modules():
        if (plan := recurrent_plan(module)) and plan.path is not None:
            op, macs = str(module.mode).lower(), survey.macs.get(plan.path, 0)
            by_path[plan.path] = [LayerReport(plan.path, op, macs, None, is_dynamic=True)]
    for path in dict.fromkeys([*survey.types, *by_path]):
        # Python may call a graph many times, so the totals come from the run of the whole model.
        total, traced = survey.macs.get(path, 0), sum(layer.macs for layer in by_path[path])
        for layer in by_path[path]:
            yield replace(layer, macs=layer.macs * total // traced) if total and traced else layer
        if not by_path[path]:
            reason = "it is in no graph" if total else "the example did not call it"
            reason = f"it {survey.untraced[path]}" if total and path in survey.untraced else reason
            yield LayerReport(path, survey.types[path], total, reason)


def _untraced(survey: Survey) -> Iterator[str]:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for path, reason in survey.untraced.items():
        by_reason[reason].append(repr(path) if path else "The model")
    for reason, (first, *others) in by_reason.items():
        alike = f" So are {len(others)} more modules." if others else ""
        yield f"{first} is called from Python, because it {reason}.{alike}"


def _skipped(graph: GraphModule) -> Iterator[tuple[str, int]]:
    if graph._fxq_plan.is_lowered:
        return ((edge.description, edge.skipped) for edge in graph._fxq_plan.edges)
    return ((edge.description, skipped_by(observer)) for edge, observer in observers_of(graph))


def summary(model: nn.Module) -> Summary:
    """A table of a prepared or converted model's layers, with the reason for each one in float."""
    check_built(model)
    survey: Survey | None = getattr(model, "_fxq_survey", None)
    if survey is None:
        raise ConfigError("summary takes the result of prepare_fx, convert_fx or quantize.")
    graphs = [graph for _, graph in graphs_in(model)]
    notes = list(_untraced(survey))
    counts = (count for graph in graphs for count in _skipped(graph))
    notes += [f"Calibration skipped {n} NaN or infinite values in {at}." for at, n in counts if n]
    return Summary(list(_layers(survey, graphs, model)), notes)
