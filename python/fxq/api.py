"""The verbs. None changes the model that it is given, unless it is asked to with `inplace`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxq._torch import uncompiled, without_autocast
from fxq.backends.config import BackendConfig
from fxq.calibration import observe
from fxq.capture.adapters import adapt, sharing_parameters
from fxq.capture.architecture import architecture_of, record
from fxq.capture.calls import Example, example_call
from fxq.capture.context import Context
from fxq.capture.copying import (
    deep_copy,
    make_ready,
    working_copy,
)
from fxq.capture.model import capture
from fxq.config.custom import ConvertCustomConfig, PrepareCustomConfig, dict_form
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.request import check_attributes, read_request
from fxq.data.batches import Batches
from fxq.data.running import Forward
from fxq.data.variety import Variety
from fxq.distributed.calibration import has_other_ranks, merging_ranks
from fxq.distributed.training import share_ranges_under_ddp
from fxq.errors import ConfigError, check_choice
from fxq.finishing import finished
from fxq.io.migrations.state_dicts import accept_old_state_dicts
from fxq.nn.deferred import Deferred, check_built
from fxq.nn.module_index import ModuleIndex
from fxq.nn.qat import warn_of_bypass
from fxq.nn.scripting import allow_scripting
from fxq.observers.steps import end_step, start_step
from fxq.ops.native import engines
from fxq.passes import pipeline
from fxq.passes.builders import Lowering
from fxq.passes.calibrated import observers_of, warn_of_coarse_ranges
from fxq.passes.custom_modules import convert_custom_modules
from fxq.passes.fold import fold_all_norms
from fxq.passes.observe import has_data
from fxq.report import warn_of_low_coverage
from fxq.runtime.graph_module import GraphModule, graphs_in, recompiled
from fxq.runtime.state import find_model_plan, state_of
from fxq.training import add_norm_switches, remove_training_aids

Config = Mapping[str, Any]  # any config's dict form


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Results hold tensors that can be loaded into later, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), without_autocast():
        yield


def check_prepared(verb: str, model: nn.Module) -> None:
    whole = find_model_plan(model)
    if whole is None:
        is_wrapper = find_model_plan(getattr(model, "module", None))
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, not a {type(model).__name__}."
            + (" Pass its .module." if is_wrapper else "")
        )
    if whole.is_converted:
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, but this one is already converted."
        )


def make_prepared(
    model: nn.Module,
    example: Example,
    mapping: Any,
    configs: tuple[Any, Any] = (None, None),
    training: bool = False,
    inplace: bool = False,
) -> nn.Module:
    model = make_ready(model) if inplace else working_copy(model, training)
    # Qconfig rules may name the layers that adapters add, so they are read afterwards.
    left_alone = {
        *read_request(model, {}, *configs).sealed,
        *(sharing_parameters(model) if training else ()),
    }
    architecture = architecture_of(model)
    model, adapted = adapt(model, example, left_alone)
    record(model, architecture, training, adapted)
    request = read_request(model, mapping, *configs)
    return accept_old_state_dicts(pipeline.prepare(request, example, training, inplace))


@ordinary_tensors()
def prepare_fx(
    model: nn.Module,
    qconfig_mapping: QConfigMapping | Config,
    example_inputs: tuple[Any, ...] | None = None,
    prepare_custom_config: PrepareCustomConfig | Config | None = None,
    backend_config: BackendConfig | Config | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Returns a copy of `model` in eval mode, with observers, ready for calibration.

    `example_inputs` and `example_kwargs` are the arguments of one real call, and are required. They
    show which values are floating-point tensors, and do not count as calibration data.
    """
    example = example_call(example_inputs, example_kwargs)
    return make_prepared(model, example, qconfig_mapping, (prepare_custom_config, backend_config))


@ordinary_tensors()
def prepare_qat_fx(
    model: nn.Module,
    qconfig_mapping: QConfigMapping | Config,
    example_inputs: tuple[Any, ...] | None = None,
    prepare_custom_config: PrepareCustomConfig | Config | None = None,
    backend_config: BackendConfig | Config | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Returns a copy of `model` with fake quantizers, ready for quantization-aware training.

    The copy is in the model's mode, and has parameters of its own: make the optimizer from it.
    """
    example = example_call(example_inputs, example_kwargs)
    prepared = make_prepared(
        model, example, qconfig_mapping, (prepare_custom_config, backend_config), training=True
    )
    modes = {path: module.training for path, module in model.named_modules()}
    for path, module in prepared.named_modules():
        module.training = modes.setdefault(path, modes[path.rpartition(".")[0]])
    add_norm_switches(prepared)
    prepared.register_forward_hook(share_ranges_under_ddp)
    return prepared


def chosen_engine(engine: str | None) -> str:
    """Empty for the default of whichever machine the model runs on."""
    if engine not in (None, "x86", "onednn"):  # torch.ao's names for its best x86 engines
        check_choice("engine on this machine", engine, engines())
    return engine if engine and engine in engines() else ""


def _has_none(mapping: QConfigMapping) -> bool:
    rules = (rule for key, rules in mapping.to_dict().items() if key for rule in rules)
    return any(rule[-1] is None for rule in rules)


def _converted(prepared: nn.Module, custom: Any, lowering: Lowering, reference: bool) -> nn.Module:
    check_built(prepared)
    prepared = uncompiled(prepared)
    check_prepared("convert_fx", prepared)
    config = ConvertCustomConfig.from_dict(dict_form(custom, ConvertCustomConfig))
    check_attributes(prepared, config.preserved_attributes)
    model = deep_copy(prepared, to_cpu=True)
    remove_training_aids(model, share_ranges_under_ddp, start_step, end_step, warn_of_bypass)
    model.eval()
    if isinstance(model, GraphModule):
        state_of(model).preserved += config.preserved_attributes
    warn_of_coarse_ranges(grids := pipeline.read_calibration(model))
    pipeline.convert(model, grids, lowering, reference)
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
    qconfig_mapping: Any = None,
    backend_config: Any = None,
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


@ordinary_tensors()
def fuse_fx(model: nn.Module) -> nn.Module:
    """Returns a float copy of `model` in eval mode, with batch norms folded into their layers."""
    model = working_copy(model)
    record(model, architecture_of(model), False, [])
    model, _ = capture(model, Context(ModuleIndex(model)), None, {})
    for _, graph in graphs_in(model):
        fold_all_norms(graph)
    return allow_scripting(recompiled(model))


def calibrate(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    tokenizer: Any = None,
    merge_ranks: bool = True,
) -> None:
    """Runs `batches` through a prepared model, so that its observers learn their ranges.

    A batch is a tensor, a tuple of arguments, a mapping of keyword arguments or an `(inputs,
    labels)` pair, with or without a batch dimension, and of tensors, arrays or lists. With a
    `tokenizer` it is text. `forward(model, batch)` covers the rest. A model that is prepared for
    training runs in eval mode and without rounding while this lasts.

    Under `torch.distributed` every rank must call this, with its own shard, and all end with the
    ranges of all the data. With `merge_ranks=False`, a rank calibrates alone.
    """
    if not isinstance(prepared, Deferred):
        check_prepared("calibrate", prepared)
    is_shard = merge_ranks and has_other_ranks()
    with merging_ranks(prepared) if is_shard else contextlib.nullcontext(), without_autocast():
        data = Batches(batches, prepared, forward, tokenizer, may_be_empty=is_shard)
        observers = [o for _, graph in graphs_in(prepared) for _, o in observers_of(graph)]
        is_all = bool(observers) and not (is_shard or any(map(has_data, observers)))
        observe(prepared, variety := Variety(data), data)
        if is_all:
            variety.check()
