"""How a qconfig has a weight rounded, and what `summary` says of it."""

from collections.abc import Sequence

from torch import Tensor

from fxq.config.qconfig import QConfig, default_qconfig
from fxq.observers.reading import Mode, group_size_of, mode_of, row_quant_max
from fxq.passes.plan import LayerReport, WeightPlan


def layer_plan(qconfig: QConfig, pair_limit: bool, path: str | None, inputs: int) -> WeightPlan:
    mode, factory = mode_of(qconfig.activation), qconfig.weight
    if mode is not Mode.WEIGHT_ONLY:
        return WeightPlan(factory, pair_limit, path, mode, row_quant_max(qconfig.activation))
    size = group_size_of(factory)
    if inputs < size:  # part of a group may take more room than 8 bits do
        factory, size = default_qconfig.weight, 0
    return WeightPlan(factory, False, path, mode, group_size=size)


def run_time_plan(qconfig: QConfig, pair_limit: bool, path: str, inputs: int) -> WeightPlan:
    """For a layer whose input no observer can see."""
    plan = layer_plan(qconfig, pair_limit, path, inputs)
    plan.mode = Mode.DYNAMIC if plan.mode is Mode.STATIC else plan.mode
    return plan


def embedding_plan(qconfig: QConfig, path: str | None, width: int) -> WeightPlan:
    """Rows differ too much to share a scale, whatever suits the layers that multiply."""
    plan = WeightPlan(default_qconfig.weight, False, path, Mode.WEIGHT_ONLY)
    if mode_of(qconfig.activation) is Mode.WEIGHT_ONLY:
        plan = layer_plan(qconfig, False, path, width)
    plan.is_embedding = True
    return plan


def layer_name(weight_path: str) -> str:
    owner, _, name = weight_path.rpartition(".")
    return owner if name == "weight" else weight_path


def weight_report(
    path: str, op: str, macs: int, weights: Sequence[Tensor], plan: WeightPlan
) -> LayerReport:
    """For a layer that is in no graph."""
    count, size = sum(w.numel() for w in weights), weights[0].element_size()
    return LayerReport(path, op, macs, count, size).planned(plan)
