"""The verbs that capture a float model."""

from collections.abc import Mapping

from torch import nn

from fxq._torch import Args
from fxq.api.common import Config, ordinary_tensors
from fxq.backends.config import BackendConfig
from fxq.capture.architecture import architecture_of, record
from fxq.capture.copying import check_is_eager, check_model, deep_copy, sharing_copy, working_copy
from fxq.capture.hollow import is_in_place_only, standing_in
from fxq.capture.model import capture
from fxq.capture.scopes import ModuleIndex
from fxq.capture.tracing.context import Context
from fxq.config.custom import PrepareCustomConfig
from fxq.config.mapping import QConfigMapping
from fxq.distributed.training import share_ranges_under_ddp
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.io.torch_ao import accept_torch_ao_states
from fxq.nn.attention import Attention, join_projections
from fxq.observers.switches import start_ranges_together
from fxq.passes import pipeline
from fxq.passes.prepare import lora, warm_start
from fxq.passes.prepare.bank import add_bank
from fxq.passes.prepare.fold import fold_all_norms
from fxq.paths import PRIVATE
from fxq.ptq.blocks.workplace import blocks_of
from fxq.ptq.choices import keep_choices_in_state
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.scripting import allow_scripting, refuse_scripting
from fxq.runtime.settling import recompiled
from fxq.runtime.state import find_model_plan
from fxq.runtime.training import accept_float_states, add_norm_switches, follow_torch_ao_switches
from fxq.tracking.calls import Call, example_call


def ready_for_calibration(prepared: nn.Module) -> nn.Module:
    keep_choices_in_state(prepared)
    return refuse_scripting(accept_old_state_dicts(prepared))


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
    return ready_for_calibration(pipeline.prepare(model, example, qconfig_mapping, configs))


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
    `model` may be calibrated, on the meta device, or a peft model with LoRA adapters. One that FSDP
    has sharded cannot be copied, and so is prepared in place.
    """
    example = example_call(example_inputs, example_kwargs)
    configs = (prepare_custom_config, backend_config)
    check_is_eager(model)
    model = model if is_in_place_only(model) else deep_copy(model)
    if not lora.has_plain_lora(model):
        lora.warn_of_other_adapters(model)
        return _trainable(model, qconfig_mapping, example, configs, [])
    base, adapters = lora.take_out_adapters(model)
    try:
        base = _trainable(base, lora.for_the_base(qconfig_mapping), example, configs, adapters)
    finally:
        lora.put_back_adapters(model, base, adapters)
    return model


def _trainable(
    model: nn.Module,
    mapping: object,
    example: Call,
    configs: tuple[object, object],
    adapters: list[lora.Wrapped],
) -> nn.Module:
    """Changes `model`."""
    calibrated = sharing_copy(model) if find_model_plan(model) else None
    if calibrated is not None:
        model = warm_start.strip(model)
        mapping = warm_start.mapping_after(calibrated, ModuleIndex(model), mapping)
    check_model(model)
    modes = {path: module.training for path, module in model.named_modules()}
    is_meta = any(parameter.is_meta for parameter in model.parameters())
    with standing_in(model, example) as example:
        prepared = pipeline.prepare(model, example, mapping, configs, training=True)
        for path, module in prepared.named_modules():
            module.training = modes.setdefault(path, modes[path.rpartition(".")[0]])
        add_norm_switches(prepared, is_meta)
        ranges = {k: v.clone() for k, v in prepared.state_dict().items() if PRIVATE in k}
        if calibrated is not None:
            warm_start.take_over(calibrated, prepared)
        for attention in [m for m in prepared.modules() if isinstance(m, Attention)]:
            join_projections(attention)
    lora.merge_in_training(prepared, adapters)
    add_bank(prepared, blocks_of(prepared))
    follow_torch_ao_switches(prepared)
    start_ranges_together(prepared)
    prepared.register_forward_hook(share_ranges_under_ddp)
    accept_torch_ao_states(prepared, ranges)
    accept_float_states(accept_old_state_dicts(prepared), ranges)
    lora.keep_ranges_in_adapter_files(prepared)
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
