"""The verbs that turn a calibrated or trained model into an int8 or a reference one."""

from torch import nn

from fxq._torch import uncompiled
from fxq.analysis.summary import warn_of_low_coverage
from fxq.api.common import Config, check_prepared, ordinary_tensors
from fxq.api.saving import offer_save_pretrained
from fxq.capture.copying import deep_copy, set_eval
from fxq.config.custom import ConvertCustomConfig, dict_form
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.distributed.training import share_ranges_under_ddp
from fxq.errors import ConfigError, check_choice
from fxq.io.foreign import keep_apart_from_float
from fxq.io.migrations.modules import warn_of_bypass
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.io.torch_ao import take_torch_ao_state
from fxq.nn.weight_bank import end_forward, start_forward
from fxq.observers.steps import end_step, start_step
from fxq.ops.native import engines
from fxq.passes import pipeline
from fxq.passes.convert.builders import Lowering
from fxq.passes.convert.calibrated import warn_of_coarse_ranges
from fxq.passes.convert.edited import take_in_edits
from fxq.passes.plan.request import check_attributes
from fxq.passes.prepare import lora
from fxq.passes.prepare.custom_modules import convert_custom_modules
from fxq.passes.prepare.functional import remove_rounding_forwards
from fxq.runtime.blocks import replay_blocks
from fxq.runtime.deferred import check_built
from fxq.runtime.graph_module import GraphModule
from fxq.runtime.scripting import allow_scripting
from fxq.runtime.state import state_of
from fxq.runtime.training import remove_training_aids

_TRAINING_HOOKS = (
    *(start_step, end_step, start_forward, end_forward),
    *(share_ranges_under_ddp, warn_of_bypass, take_torch_ao_state, *lora.HOOKS),
)


def finished(model: nn.Module) -> nn.Module:
    """Freezes a converted or loaded model, and readies it for scripting and for old states."""
    keep_apart_from_float(accept_old_state_dicts(model))
    offer_save_pretrained(model)
    return allow_scripting(replay_blocks(model.requires_grad_(False)))


def chosen_engine(engine: str | None) -> str:
    """Checks an engine's name. It returns "" for the default of the machine that runs the model."""
    if engine not in (None, "x86", "onednn"):  # torch.ao's names for its best x86 engines
        check_choice("engine on this machine", engine, engines())
    return engine if engine and engine in engines() else ""


def _has_none(mapping: QConfigMapping) -> bool:
    rules = (rule for key, rules in mapping.to_dict().items() if key for rule in rules)
    return any(rule[-1] is None for rule in rules)


def _converted(
    prepared: nn.Module, custom: object, lowering: Lowering, reference: bool
) -> nn.Module:
    check_built(prepared)
    prepared = uncompiled(prepared)
    check_prepared("convert_fx", prepared)
    config = ConvertCustomConfig.from_dict(dict_form(custom, ConvertCustomConfig))
    check_attributes(prepared, config.preserved_attributes)
    model = lora.with_adapters_merged(deep_copy(prepared, to_cpu=True))
    remove_rounding_forwards(model)
    remove_training_aids(model, *_TRAINING_HOOKS)
    set_eval(model)
    take_in_edits(model)
    if isinstance(model, GraphModule):
        state_of(model).preserved += config.preserved_attributes
    warn_of_coarse_ranges(all_qparams := pipeline.read_calibration(model))
    pipeline.convert(model, all_qparams, lowering, reference)
    convert_custom_modules(model, config)
    warn_of_low_coverage(model)
    return finished(model)


@ordinary_tensors()
def convert_fx(
    prepared: nn.Module,
    convert_custom_config: ConvertCustomConfig | Config | None = None,
    *,
    debug: bool = False,
    engine: str | None = None,
    check_ranges: bool = True,
    qconfig_mapping: object = None,
    backend_config: object = None,
) -> nn.Module:
    """Returns the int8 form of a calibrated or trained model.

    With `debug`, the result runs each int8 op's definition in plain PyTorch, and gives the same
    bits. Without an `engine`, it uses the default of whichever machine it runs on.

    Untraced Python code may take a branch that calibration did not. With `check_ranges`, values
    from it that are far outside their calibrated range get a new one, or raise where they cannot.

    The last two arguments are for torch.ao's scripts, which repeat them. Those of prepare hold.
    """
    if qconfig_mapping is not None and _has_none(as_mapping(qconfig_mapping)):
        raise ConfigError(
            "convert_fx cannot set qconfigs to None. Give the mapping to prepare_fx only."
        )
    lowering = Lowering(chosen_engine(engine), debug, check_ranges)
    return _converted(prepared, convert_custom_config, lowering, False)


@ordinary_tensors()
def convert_to_reference_fx(
    prepared: nn.Module, convert_custom_config: ConvertCustomConfig | Config | None = None
) -> nn.Module:
    """Returns float ops with quantize and dequantize around them, for other backends to lower."""
    return _converted(prepared, convert_custom_config, Lowering("", False), reference=True)
