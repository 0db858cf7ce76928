"""Starts training where post-training quantization has got to.

The float model is still inside a calibrated one. It is prepared anew, for training, and then takes
over each range, smoothing and rounding that has a counterpart.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of, children_of
from fxq.capture.scopes import ModuleIndex
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.qconfig import QConfig, default_qat_qconfig, default_qconfig
from fxq.errors import CaptureError
from fxq.formats.tuning import Tuning
from fxq.ir.plan import Edge
from fxq.ir.weights import WeightUse
from fxq.nn.qat import FakeQuantizeWeight
from fxq.observers.min_max import is_stock_min_max
from fxq.observers.reading import Mode, mode_of, qparams_of, unwrapped
from fxq.observers.scaled import Scaled
from fxq.ops.weights import as_pairs, for_outputs, from_pairs, per_input, per_output
from fxq.passes.plan.resolve import has_rule
from fxq.passes.prepare.bank import norms_after, weight_quantizers
from fxq.passes.prepare.observe import has_data, modules_of
from fxq.paths import PRIVATE, fetch
from fxq.runtime.graph_module import graphs_in, uninstall
from fxq.runtime.guards import is_the_users
from fxq.runtime.state import ATTRIBUTE, State, plan_of, state_of, whole_plan
from fxq.runtime.training import remove_hooks

_NODE_NUMBER = re.compile(r"_\d+'")  # which shifts where training adds nodes


def strip(calibrated: nn.Module) -> nn.Module:
    """Turns a copy of a calibrated model back into the float one."""
    whole, graphs = whole_plan(calibrated), [graph for _, graph in graphs_in(calibrated)]
    if whole.is_converted:
        raise CaptureError(
            "This model is converted, and has lost the float weights that training needs. Pass the "
            "result of fxq.quantize(..., convert=False), or a calibrated one of prepare_fx."
        )
    if whole.qconfigs is None:
        raise CaptureError(
            "This model is already prepared for training, or by an earlier fxq. Pass the float "
            "model, or a calibrated one of prepare_fx."
        )
    is_custom = any(state_of(module).quant_type for module in calibrated.modules())
    if is_custom or not all(state_of(graph).is_installed for graph in graphs):
        raise CaptureError(
            "Training cannot start from a calibrated model that was a GraphModule, or that has "
            "standalone or custom modules. Pass the float model."
        )
    remove_hooks(calibrated, lambda hook: not is_the_users(hook))
    for module in list(calibrated.modules()):
        state = state_of(module)
        uninstall(module)
        children_of(module).pop(PRIVATE, None)
        for name in [k for k in vars(module) if k.startswith((PRIVATE, "__prepare_scriptable"))]:
            del vars(module)[name]
        if state.scope or state.architecture:
            vars(module)[ATTRIBUTE] = State(state.scope, state.architecture)
    return calibrated


def mapping_after(calibrated: nn.Module, index: ModuleIndex, given: object) -> QConfigMapping:
    """Each layer keeps its mode. `given` has the say on static ones, and wherever it has a rule."""
    asked, had = as_mapping(given), as_mapping(whole_plan(calibrated).qconfigs)

    def is_static(qconfig: QConfig | None) -> bool:
        return qconfig is not None and mode_of(qconfig.activation) is Mode.STATIC

    def trainable(qconfig: QConfig | None) -> QConfig | None:
        if is_static(qconfig) and is_static(asked.global_qconfig):
            return asked.global_qconfig
        return default_qat_qconfig if qconfig == default_qconfig else qconfig

    mapping = QConfigMapping.from_dict(asked.to_dict()).set_global(trainable(had.global_qconfig))
    for call, qconfig in had.object_type_qconfigs.items():
        mapping.object_type_qconfigs.setdefault(call, trainable(qconfig))
    for path, qconfig in had.module_name_qconfigs.items():
        if path in index.scopes and not has_rule(path, asked, index):
            mapping.set_module_name(path, trainable(qconfig))
    return mapping


def _edges(model: nn.Module) -> dict[object, tuple[Edge, nn.Module]]:
    found, counts = dict[object, tuple[Edge, nn.Module]](), Counter[object]()
    for _, graph in graphs_in(model):
        for edge, module in modules_of(graph):
            key = _NODE_NUMBER.sub("'", edge.description), edge.channels, edge.is_rounded
            counts[key] += 1
            found[key, counts[key]] = edge, module
    return found


def _take_range(edge: Edge, source: nn.Module, target: nn.Module) -> None:
    scale, zero_point, *ends = qparams_of(unwrapped(source), edge.description, edge.channels)
    if isinstance(source, Scaled):
        buffers_of(target)["factors"] = source.factors.to(next(target.buffers()).device, copy=True)
    observer = unwrapped(target)
    observer(((torch.stack(ends) - zero_point) * scale).to(next(target.buffers()).device))
    # Calibration has chosen what to clip, and a moving average would drift to the extremes.
    if is_stock_min_max(observer):
        target.disable_observer()  # type: ignore[operator]


def _take_ranges(calibrated: nn.Module, prepared: nn.Module) -> set[int]:
    """Returns the ids of the edges of `prepared` that now have factors."""
    known, scaled = _edges(calibrated), set()
    for key, (edge, target) in _edges(prepared).items():
        old, source = known.get(key, (edge, None))
        is_scaled = isinstance(source, Scaled)
        if source is None or (is_scaled and "factors" not in getattr(target, "OPTIONAL", ())):
            continue
        if has_data(unwrapped(source)):
            _take_range(old, source, target)
            edge.padding_seen = old.padding_seen
            scaled |= {id(edge)} if is_scaled else set()
    return scaled


def _chosen(use: WeightUse, rows: Tensor, tuning: Tuning) -> tuple[Tensor, list[Tensor | None]]:
    """The rows as calibration has rounded them, and their qparams, both from before any fold."""
    gain = torch.ones(len(rows)) if use.gain is None else use.gain.cpu()
    folded, tuning = rows * per_output(gain, rows), replace(tuning.on(rows.device), gain=None)
    packed = use.format.quantize(folded, tuning, str(use.path), None)
    rounded = use.format.dequantize(packed, tuple(rows.shape), slice(None))
    if tuning.smoothing is not None:
        rounded = rounded * per_input(tuning.smoothing, rows, slice(None))
    is_erased = gain.abs() < 1e-12
    rounded = rows.where(per_output(is_erased, rows), rounded / per_output(gain, rows))
    if use.format.group_size:
        qparams = tuning.qparams or use.format.choose_qparams(
            tuning.smoothed(rows, slice(None)), ""
        )
        return rounded, [qparams.scale, qparams.zero_point]
    covering = rows.flatten(1).abs().amax(1) / 127
    return rounded, [covering.where(is_erased, packed.scale / gain.abs()), None]


def _take_weight(old: WeightUse, quantizer: FakeQuantizeWeight, weight: Tensor) -> Tensor:
    """Sets what the quantizer holds, and returns the rows that calibration has chosen."""
    rows = quantizer.rows_of(weight).float().cpu()
    count = len(weight) if quantizer.is_stack else 1
    tunings = [(old.experts or {}).get(i) or old.tuning or Tuning() for i in range(count)]
    held = {"output_gain": tunings[0].gain}
    if factors := [t.smoothing.cpu() for t in tunings if t.smoothing is not None]:
        each = (
            torch.ones_like(factors[0]) if t.smoothing is None else t.smoothing for t in tunings
        )
        held["smoothing"] = torch.cat([part.cpu() for part in each])
    limits = {t.qparams.limit for t in tunings if t.qparams}
    if limits == {quantizer.limit} and quantizer.per_channel:
        parts = [_chosen(old, *pair) for pair in zip(rows.chunk(count), tunings, strict=True)]
        rows, columns = torch.cat([rounded for rounded, _ in parts]), (q for _, q in parts)
        for name, column in zip(quantizer.OPTIONAL, zip(*columns, strict=True), strict=False):
            held[name] = None if column[0] is None else torch.cat(column)
        if quantizer.log_ratio is not None:
            quantizer.log_ratio.zero_()
    for name, value in held.items():
        if value is not None:
            buffers_of(quantizer)[name] = (
                value.to(weight.device, torch.float32).contiguous().clone()
            )
    return rows if "held_scale" in held else quantizer.rows_of(quantizer(weight)[0]).float().cpu()


def _unrounded(rows: Tensor, quantizer: FakeQuantizeWeight, weight: Tensor) -> Tensor:
    """Weights that round to `rows`, and are spread over their steps as float ones are.

    In the middle of its step, no weight would change before training had moved it by half of one.
    """
    scale, smoothing = (buffers_of(quantizer).get(name) for name in ("held_scale", "smoothing"))
    step = scale.cpu()  # type: ignore[union-attr]
    if size := quantizer.group_size:
        step = step.repeat_interleave(size, 1)[:, : rows.size(1)]
    else:
        step = per_output(step, rows)
    step = step if smoothing is None else step * per_input(smoothing.cpu(), rows, slice(None))
    steps = rows / step
    # A weight that GPTQ has taken past an edge starts as far inside as it was outside.
    away = quantizer.rows_of(weight).float().cpu() / step - steps
    room = (0.49 - (steps.abs() + 0.5) * torch.finfo(weight.dtype).eps / 2).clamp(min=0)
    offset = (((away - 0.5) % 2 - 1).abs() - 0.5).clamp(-room, room).nan_to_num(0)
    if quantizer.pair_limit:  # which would raise the scale of a pair that is right at it
        is_full = as_pairs(steps).sum(2, keepdim=True).abs().expand(-1, -1, 2) > 126.5
        offset = offset.where(~from_pairs(is_full, rows), steps * -(2**-13))
    return rows + offset * step


def _correct_bias(model: nn.Module, path: str, norm: str | None, lost: Tensor) -> None:
    """`lost` is what rounding takes from each output on average. A layer gains no parameter."""
    bias = getattr(fetch(model, path.rpartition(".")[0]), "bias", None)
    if norm:
        (mean := fetch(model, norm).running_mean).sub_(lost.to(mean))
    elif path.endswith("weight") and isinstance(bias, Tensor) and bias.shape == lost.shape:
        bias.add_(lost.to(bias))


def _counterpart(calibrated: nn.Module, path: str, use: WeightUse) -> WeightUse | None:
    def kind(use: WeightUse) -> object:
        return use.role, use.mode, use.format.layout, use.inputs_first

    weight = whole_plan(calibrated).weights.by_path.get(path)
    return next((old for old in (weight.uses if weight else ()) if kind(old) == kind(use)), None)


def _with_factors_on(old: WeightUse, input: bool, output: bool) -> WeightUse | None:
    """A static layer's factors only cancel with those of its edges."""
    if old.tuning is None or (old.tuning.smoothing is not None) != input:
        return None
    return replace(old, tuning=replace(old.tuning, gain=old.tuning.gain if output else None))


def take_over(calibrated: nn.Module, prepared: nn.Module) -> None:
    scaled, norms = _take_ranges(calibrated, prepared), norms_after(prepared)
    ends = {
        step.weight: [
            i is not None and id(plan.edges[i]) in scaled for i in (step.inputs[0], step.output)
        ]
        for plan in (plan_of(graph) for _, graph in graphs_in(prepared))
        for step in plan.steps
        if step.weight
    }
    found = defaultdict[Tensor, list[tuple[str, WeightUse, FakeQuantizeWeight]]](list)
    for each in weight_quantizers(prepared):
        found[fetch(prepared, each[0])].append(each)
    for weight, uses in found.items():
        chosen = None  # each use has to see the float weight
        for path, use, quantizer in uses:
            old = _counterpart(calibrated, path, use)
            old = _with_factors_on(old, *ends[use]) if old and use.mode is Mode.STATIC else old
            if old is None:
                continue
            rows = _take_weight(old, quantizer, weight)
            if old.input_mean is not None and len(uses) == 1:
                lost = (quantizer.rows_of(weight).cpu() - rows).flatten(1)
                mean = for_outputs(old.input_mean.cpu(), len(rows), slice(None))
                _correct_bias(prepared, path, norms.get(use), (lost * mean).sum(1))
            if chosen is None and "held_scale" in buffers_of(quantizer):
                chosen = quantizer.stored_like(weight, _unrounded(rows, quantizer, weight))
        if chosen is not None:
            weight.copy_(chosen)
