"""The passes in order, from a working copy to a prepared model and on to a converted one."""

from torch import Tensor, nn

from fxq.capture.adapters import adapt, sharing_parameters
from fxq.capture.architecture import architecture_of, forget_settings, record
from fxq.capture.computed_weights import weight_hooks_lifted
from fxq.capture.copying import make_ready, working_copy
from fxq.capture.model import capture
from fxq.capture.tracing.context import Context
from fxq.passes.convert.builders import Lowering
from fxq.passes.convert.calibrated import (
    check_calibration,
    read_qparams,
    remove_dropout,
    remove_observers,
)
from fxq.passes.convert.free import FloatWeights
from fxq.passes.convert.lower import lower
from fxq.passes.convert.reference import REFERENCE_REASON, lower_to_reference
from fxq.passes.convert.unobserved import demote_unobserved
from fxq.passes.convert.untraced import lower_functional_weights, lower_recurrent_layers
from fxq.passes.graph.canonicalize import (
    canonicalize_views,
)
from fxq.passes.graph.constants import settle_devices
from fxq.passes.plan.embeddings import keep_embeddings_in_float
from fxq.passes.plan.model import plan_model
from fxq.passes.plan.request import Request, read_request
from fxq.passes.prepare.bank import note_other_uses
from fxq.passes.prepare.custom_modules import observe_custom_modules
from fxq.passes.prepare.fold import fold_planned_norms
from fxq.passes.prepare.functional import simulate_untraced, stop_simulating_untraced
from fxq.passes.prepare.observe import cover_repeated_calls, insert_observers
from fxq.passes.prepare.simulate import simulate_int8, stop_simulating
from fxq.runtime.graph_module import GraphModule, graphs_in
from fxq.runtime.settling import recompiled
from fxq.runtime.state import attach_state, whole_plan
from fxq.tracking.calls import Example


def prepare(
    model: nn.Module,
    example: Example,
    mapping: object,
    configs: tuple[object, object] = (None, None),
    training: bool = False,
    inplace: bool = False,
) -> nn.Module:
    """Adapts, captures, plans and observes. `configs` are the custom and backend ones.

    It works on a copy unless it is `inplace`, or for training, where the caller makes that.
    """
    model = make_ready(model, training) if inplace or training else working_copy(model)
    # Qconfig rules may name the layers that adapters add, so they are read afterwards.
    left_alone = {
        *read_request(model, {}, *configs).sealed,
        *(sharing_parameters(model) if training else ()),
    }
    architecture = architecture_of(model)
    model, adapted = adapt(model, example, left_alone)
    record(model, architecture, training, [*architecture.get("adapted", ()), *adapted])
    with weight_hooks_lifted(model):
        return _observed(model, example, read_request(model, mapping, *configs), training, inplace)


def _observed(
    model: nn.Module, example: Example, request: Request, training: bool, inplace: bool
) -> nn.Module:
    context = Context(
        request.index, training, request.standalone_modules(), request.sealed, keeps_root=inplace
    )
    preserved = {path: s.custom.preserved_attributes for path, s in request.settings.items()}
    model, survey = capture(model, context, example, preserved)
    forget_settings(model, survey.stateful)
    attach_state(model).model_plan = plan_model(model, request, survey, training)
    for _, graph in reversed(list(graphs_in(model))):
        # Training needs each norm as it is, so there the fold is simulated, and done at convert.
        if not training:
            fold_planned_norms(graph)
        insert_observers(graph, training)
        if training:
            simulate_int8(graph)
    if not training:
        whole_plan(model).qconfigs = request.by_module()
    cover_repeated_calls(model, survey.repeated if training else [])
    observe_custom_modules(model, request, training)
    recompiled(model, training)
    if training:
        simulate_untraced(model, whole_plan(model).weights, survey.uses)
        note_other_uses(model, survey.uses)
    return model


def read_calibration(model: nn.Module) -> dict[GraphModule, list[Tensor]]:
    """Reads the qparams of each graph. It raises if calibration is unusable."""
    graphs = [graph for _, graph in graphs_in(model)]
    check_calibration(graphs)
    all_qparams: dict[GraphModule, list[Tensor]] = {}
    for graph in graphs:
        read_qparams(graph, all_qparams)
    return all_qparams


def convert(
    model: nn.Module,
    all_qparams: dict[GraphModule, list[Tensor]],
    lowering: Lowering,
    reference: bool,
) -> None:
    """Turns a prepared model, in place, into an int8 one or a reference one."""
    graphs, whole = [graph for _, graph in graphs_in(model)], whole_plan(model)
    stop_simulating_untraced(model, whole.weights)
    for graph in graphs:
        stop_simulating(graph)
        settle_devices(graph)
        remove_observers(graph)
        fold_planned_norms(graph)
    demote_unobserved(graphs)
    lowering.floats = FloatWeights(model)
    if reference:
        keep_embeddings_in_float(model, whole.weights, lambda *_: REFERENCE_REASON)
    else:
        lower_functional_weights(model, whole.weights, lowering)
    for graph in graphs:
        canonicalize_views(graph)
        (lower_to_reference if reference else lower)(graph, all_qparams[graph], lowering)
        remove_dropout(graph)
    lowering.floats.finish()
    recompiled(model)
    if reference:
        for layer in whole.layers:
            layer.reason = REFERENCE_REASON
    else:
        lower_recurrent_layers(model, whole.weights, lowering)
    for _, use in whole.weights.uses():
        use.tuning = use.experts = use.input_mean = (
            None  # the table outlives convert, and these are large
        )
    whole.is_converted, whole.qconfigs = True, None
    whole.engine = "reference" if reference else "debug" if lowering.debug else lowering.engine
