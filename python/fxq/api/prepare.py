"""The verbs that capture a float model."""

from collections.abc import Mapping

from torch import nn

from fxq._torch import Args
from fxq.api.common import Config, ordinary_tensors
from fxq.backends.config import BackendConfig
from fxq.capture.architecture import architecture_of, record
from fxq.capture.copying import working_copy
from fxq.capture.model import capture
from fxq.capture.scopes import ModuleIndex
from fxq.capture.tracing.context import Context
from fxq.config.custom import PrepareCustomConfig
from fxq.config.mapping import QConfigMapping
from fxq.distributed.training import share_ranges_under_ddp
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.nn.attention import Attention, join_projections
from fxq.observers.switches import start_ranges_together
from fxq.passes import pipeline
from fxq.passes.prepare.fold import fold_all_norms
from fxq.ptq.choices import keep_choices_in_state
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.scripting import allow_scripting, refuse_scripting
from fxq.runtime.settling import recompiled
from fxq.runtime.training import accept_float_states, add_norm_switches, follow_torch_ao_switches
from fxq.tracking.calls import example_call


@ordinary_tensors()
def prepare_fx(
    model: nn.Module,
    qconfig_mapping: QConfigMapping | Config,
    example_inputs: Args | None = None,
    prepare_custom_config: PrepareCustomConfig | Config | None = None,
    backend_config: BackendConfig | Config | None = None,
    *,
    example_kwargs: Mapping[str, object] | None = None,
) -> nn.Module:
    """Returns a copy of `model` in eval mode, with observers, ready for calibration.

    `example_inputs` and `example_kwargs` are the arguments of one real call, and are required. They
    show which values are floating-point tensors, and do not count as calibration data.
    """
    example = example_call(example_inputs, example_kwargs)
    configs = (prepare_custom_config, backend_config)
    prepared = pipeline.prepare(model, example, qconfig_mapping, configs)
    keep_choices_in_state(prepared)
    return refuse_scripting(accept_old_state_dicts(prepared))


@ordinary_tensors()
def prepare_qat_fx(
    model: nn.Module,
    qconfig_mapping: QConfigMapping | Config,
    example_inputs: Args | None = None,
    prepare_custom_config: PrepareCustomConfig | Config | None = None,
    backend_config: BackendConfig | Config | None = None,
    *,
    example_kwargs: Mapping[str, object] | None = None,
) -> nn.Module:
    """Returns a copy of `model` with fake quantizers, ready for quantization-aware training.

    The copy is in the model's mode, and has parameters of its own: make the optimizer from it.
    """
    example = example_call(example_inputs, example_kwargs)
    configs = (prepare_custom_config, backend_config)
    prepared = pipeline.prepare(model, example, qconfig_mapping, configs, training=True)
    modes = {path: module.training for path, module in model.named_modules()}
    for path, module in prepared.named_modules():
        module.training = modes.setdefault(path, modes[path.rpartition(".")[0]])
        if isinstance(module, Attention):
            join_projections(module)
    add_norm_switches(prepared)
    follow_torch_ao_switches(prepared)
    start_ranges_together(prepared)
    prepared.register_forward_hook(share_ranges_under_ddp)
    accept_float_states(accept_old_state_dicts(prepared))
    return refuse_scripting(prepared)


@ordinary_tensors()
def fuse_fx(model: nn.Module) -> nn.Module:
    """Returns a float copy of `model` in eval mode, with batch norms folded into their layers."""
    model = working_copy(model)
    record(model, architecture_of(model), False, [])
    model, _ = capture(model, Context(ModuleIndex(model), makes_plain_graph=True), None, {})
    for _, graph in graphs_in(model):
        fold_all_norms(graph)
    return allow_scripting(recompiled(model))
