"""Checks on converted graphs, for backend authors and for fxq's own tests."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from fxq._torch import Function
from fxq.api.convert import convert_fx
from fxq.api.prepare import prepare_fx, prepare_qat_fx
from fxq.config.qconfig import default_dynamic_qconfig, default_qconfig, get_default_qat_qconfig
from fxq.errors import check_choice
from fxq.nn.saved import SAVED
from fxq.ops.native import engines
from fxq.paths import fetch
from fxq.runtime.graph_module import graphs_in
from fxq.tracking.calls import example_call

__all__ = ["NodeSpec", "QuantType", "check_graph_mode_op"]


class QuantType(enum.Enum):
    DYNAMIC = 0
    STATIC = 1
    QAT = 2


@dataclass(frozen=True, repr=False)
class NodeSpec:
    """A kind of graph node."""

    op: str
    target: Any

    @classmethod
    def call_function(cls, target: Function) -> Self:
        return cls("call_function", target)

    @classmethod
    def call_method(cls, target: str) -> Self:
        return cls("call_method", target)

    @classmethod
    def call_module(cls, target: type[nn.Module] | str) -> Self:
        """A call of a module of exactly this class, or of a class of this name."""
        return cls("call_module", target)

    def _matches(self, found: "NodeSpec") -> bool:
        by_name = found.op == "call_module" and self.target == found.target.__name__
        return self.op == found.op and (self.target == found.target or by_name)

    def __repr__(self) -> str:
        return f"{self.op}({getattr(self.target, '__name__', self.target)})"


def _calls(model: nn.Module) -> list[NodeSpec]:
    def spec(graph: fx.GraphModule, node: fx.Node) -> NodeSpec:
        is_module = node.op == "call_module"
        return NodeSpec(node.op, type(fetch(graph, str(node.target))) if is_module else node.target)

    pairs = ((graph, node) for _, graph in graphs_in(model) for node in graph.graph.nodes)
    return [spec(graph, node) for graph, node in pairs if node.op.startswith("call_")]


def _check_names(model: nn.Module, specs: list[NodeSpec | None]) -> None:
    """Checks class names, since a misspelt one would be in no graph, and so pass a count of 0."""
    known = {type(module).__name__ for module in model.modules()}
    known |= {cls.__name__ for cls in SAVED}
    known |= {name for name, value in vars(nn).items() if isinstance(value, type)}
    for spec in filter(None, specs):
        if spec.op == "call_module" and isinstance(spec.target, str):
            check_choice("module class", spec.target, sorted(known))


def _check_nodes(
    calls: list[NodeSpec], counts: Mapping[NodeSpec, int], in_order: Iterable[NodeSpec]
) -> None:
    for spec, count in counts.items():
        found = sum(spec._matches(call) for call in calls)
        if found != count:
            raise AssertionError(f"Expected {count} of {spec}, but there are {found} in {calls}.")
    remaining = iter(calls)
    for spec in in_order:
        if not any(spec._matches(call) for call in remaining):
            raise AssertionError(f"Expected {spec}, after any listed before it, in {calls}.")


def check_graph_mode_op(
    model: nn.Module,
    inputs: tuple[object, ...] | Tensor,
    quant_type: QuantType,
    expected_node: NodeSpec | None = None,
    expected_node_occurrence: Mapping[NodeSpec, int] | None = None,
    expected_node_list: Iterable[NodeSpec] | None = None,
    debug: bool = False,
    *,
    qconfig_mapping: Any = None,
    backend_config: Any = None,
) -> nn.Module:
    """Quantizes `model` on `inputs`, and raises AssertionError unless all is as expected.

    The graph must have `expected_node`, exactly the given number of each node of
    `expected_node_occurrence`, and the nodes of `expected_node_list` in that order, with any others
    between. Every engine must give the same bits as `debug=True`. With `debug`, it is the debug
    model whose nodes are checked, and that is returned.
    """
    quant_type = QuantType[quant_type.name]  # torch.ao's own works too
    _check_names(model, [expected_node, *(expected_node_occurrence or ())])
    call, training = example_call(inputs, None), quant_type is QuantType.QAT
    qconfig = {
        QuantType.STATIC: default_qconfig,
        QuantType.DYNAMIC: default_dynamic_qconfig,
        QuantType.QAT: get_default_qat_qconfig(),
    }[quant_type]
    prepare = prepare_qat_fx if training else prepare_fx
    prepared = prepare(model, qconfig_mapping or {"": qconfig}, call.args, None, backend_config)
    with torch.no_grad():
        call.fresh().on(prepared.train(training))
        checked = convert_fx(prepared, debug=debug)
        _check_nodes(_calls(checked), expected_node_occurrence or {}, expected_node_list or ())
        _check_nodes(_calls(checked), {}, [expected_node] if expected_node else ())
        defined = call.fresh().on(convert_fx(prepared, debug=True))
        for engine in engines():
            fast = call.fresh().on(convert_fx(prepared, engine=engine))
            heading = f"The {engine} engine differs from debug=True."
            torch.testing.assert_close(
                fast, defined, rtol=0, atol=0, equal_nan=True, msg=f"{heading}\n{{}}".format
            )
    return checked
