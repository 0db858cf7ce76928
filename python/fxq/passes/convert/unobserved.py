"""Takes out of a plan the int8 regions that calibration never reached, such as an idle expert.

Their linear layers become dynamic, which needs no data. The rest stays in float.
"""

from collections.abc import Iterator

from fxq.errors import warn
from fxq.ir.ops import op_of
from fxq.ir.plan import LayerReport, Plan, Step
from fxq.observers.reading import Mode
from fxq.ops.vocabulary import Kind
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.state import plan_of

_WHY = "it saw no data in calibration"


def _lost_steps(plan: Plan) -> list[Step]:
    """Finds the steps with an edge that has no range, and those joined to them in int8."""
    lost, count = {i for i, edge in enumerate(plan.edges) if edge.is_unobserved}, 0
    while len(lost) > count:
        count = len(lost)
        joined = (edge for step in plan.steps if step.edges() & lost for edge in step.edges())
        lost |= {edge for edge in joined if not plan.edges[edge].readers}
    return [step for step in plan.steps if step.edges() & lost]


def _demote(graph: GraphModule) -> Iterator[LayerReport]:
    """Yields the layers that stay in float."""
    plan = plan_of(graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    reports = {report.node: report for report in plan.layers}
    lost = _lost_steps(plan)
    for step in lost:
        for edge in (plan.edges[index] for index in step.edges()):
            edge.readers = [name for name in edge.readers if name not in step.nodes]
        if not (step.weight and (op := op_of(graph, nodes[step.nodes[0]]))):
            continue
        report = reports[step.nodes[0]]
        report.output, report.pattern = "float", op.type.name
        if op.type.kind is Kind.LINEAR:
            report.mode, report.choice, step.weight.mode = Mode.DYNAMIC, _WHY, Mode.DYNAMIC
            step.nodes, step.inputs, step.output, step.inner = step.nodes[:1], [None], None, None
        else:
            report.reason = _WHY
            yield report
    dropped = {id(step) for step in lost if step.edges()}
    plan.steps = [step for step in plan.steps if id(step) not in dropped]


def demote_unobserved(graphs: list[GraphModule]) -> None:
    if floats := [report for graph in graphs for report in _demote(graph)]:
        names = ", ".join(repr(report.path) for report in floats)
        warn(f"{names} never ran in calibration, and stay in float.")
