"""The verbs. None changes the model that it is given, unless it is asked to with `inplace`."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxq.accuracy.sample import Sample
from fxq.accuracy.techniques import Techniques, apply
from fxq.backends.config import BackendConfig
from fxq.calibration import BATCH_FORMS, Batches, Forward, first_call, run_batches
from fxq.capture.adapters import adapt, sharing_parameters
from fxq.capture.architecture import architecture_of, record
from fxq.capture.calls import Call, example_call
from fxq.capture.context import Context
from fxq.capture.copying import (
    check_model,
    deep_copy,
    make_ready,
    move_to_cpu,
    restored_on_failure,
    working_copy,
)
from fxq.capture.model import capture
from fxq.config.custom import ConvertCustomConfig, PrepareCustomConfig, dict_form
from fxq.config.mapping import QConfigMapping, as_mapping
from fxq.config.qconfig import (
    default_dynamic_qconfig,
    default_qconfig,
    get_weight_only_qconfig,
)
from fxq.config.request import check_attributes, read_request
from fxq.distributed.calibration import has_other_ranks, merging_ranks
from fxq.distributed.training import share_ranges_under_ddp
from fxq.errors import CaptureError, ConfigError, check_choice
from fxq.nn.deferred import Deferred, check_built
from fxq.nn.finishing import finished
from fxq.nn.graph_module import GraphModule, graphs_in, recompiled
from fxq.nn.module_index import ModuleIndex
from fxq.nn.qat import warn_of_bypass
from fxq.nn.scripting import allow_scripting
from fxq.ops.native import engines, release_freed_memory
from fxq.passes import pipeline
from fxq.passes.builders import Lowering
from fxq.passes.custom_modules import convert_custom_modules
from fxq.passes.fold import fold_all_norms
from fxq.passes.weights import check_convertible
from fxq.report import warn_of_low_coverage
from fxq.training import add_norm_switches, calibrating, remove_training_aids

Config = Mapping[str, Any]  # any config's dict form
_LARGE_BATCH = 1 << 20  # values


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Results hold tensors that can be loaded into later, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def check_prepared(verb: str, model: nn.Module) -> None:
    whole = getattr(model, "_fxq_model_plan", None)
    if whole is None:
        is_wrapper = hasattr(getattr(model, "module", None), "_fxq_model_plan")
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, not a {type(model).__name__}."
            + (" Pass its .module." if is_wrapper else "")
        )
    if whole.is_converted:
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, but this one is already converted."
        )


def _prepared(
    model: nn.Module,
    example: Call,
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
    return pipeline.prepare(request, example, training, keeps_root=inplace)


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
    return _prepared(model, example, qconfig_mapping, (prepare_custom_config, backend_config))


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
    prepared = _prepared(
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
    prepared = getattr(prepared, "_orig_mod", prepared)  # inside torch.compile's wrapper
    check_prepared("convert_fx", prepared)
    config = ConvertCustomConfig.from_dict(dict_form(custom, ConvertCustomConfig))
    check_attributes(prepared, config.preserved_attributes)
    model = deep_copy(prepared, to_cpu=True)
    remove_training_aids(model, share_ranges_under_ddp, warn_of_bypass)
    model.eval()
    if isinstance(model, GraphModule):
        model._fxq_preserved += config.preserved_attributes
    pipeline.convert(model, pipeline.read_calibration(model), lowering, reference)
    convert_custom_modules(model, config)
    return _finished(model)


def _finished(model: nn.Module) -> nn.Module:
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
    merge_ranks: bool = True,
) -> None:
    """Runs `batches` through a prepared model, so that its observers learn their ranges.

    A batch is a tensor, a tuple or list of arguments, a mapping of keyword arguments, or an
    `(inputs, labels)` pair if `forward` takes one input. `forward(model, batch)` covers the rest.
    A model that is prepared for training runs in eval mode and without rounding while this lasts.

    Under `torch.distributed` every rank must call this, with its own shard, and all end with the
    ranges of all the data. With `merge_ranks=False`, a rank calibrates alone.
    """
    if not isinstance(prepared, Deferred):
        check_prepared("calibrate", prepared)
    is_shard = merge_ranks and has_other_ranks()
    with merging_ranks(prepared) if is_shard else contextlib.nullcontext(), calibrating(prepared):
        data = batches if isinstance(batches, Batches) else Batches(batches, may_be_empty=is_shard)
        run_batches(prepared, data, forward)


def mapping_for(mode: str, weight_bits: int, group_size: int, given: Any) -> QConfigMapping:
    if given is not None:
        if (mode, weight_bits, group_size) != ("static", 8, 32):
            raise ConfigError(
                "A qconfig_mapping sets each layer's mode, so leave out mode, weight_bits and "
                "group_size. Give it a global qconfig, such as fxq.default_dynamic_qconfig."
            )
        return as_mapping(given)
    weight_only = get_weight_only_qconfig(weight_bits, group_size)
    modes = {
        "static": default_qconfig,
        "dynamic": default_dynamic_qconfig,
        "weight_only": weight_only,
    }
    check_choice("mode", mode, modes)
    if weight_bits != 8 and mode != "weight_only":
        raise ConfigError(f'weight_bits={weight_bits} needs mode="weight_only", not {mode!r}.')
    return QConfigMapping().set_global(modes[mode])


def _prepared_on_batch(
    model: nn.Module, call: Call, mapping: QConfigMapping, inplace: bool
) -> nn.Module:
    """Capture runs its example four times, so two items stand for a large batch where they can.

    They can if the whole model traces, since a graph takes any batch size.
    """
    x: Any = call.args[0] if len(call.args) == 1 and not call.kwargs else None
    is_large = isinstance(x, torch.Tensor) and x.dim() > 3 and x.numel() >= _LARGE_BATCH
    if is_large and len(x) > 2 and not inplace:
        with contextlib.suppress(CaptureError):
            prepared = _prepared(model, Call((x[:2],)), mapping)
            if not vars(prepared)["_fxq_model_plan"].untraced:
                return prepared
    return _prepared(model, example_call(call.args, call.kwargs), mapping, inplace=inplace)


@ordinary_tensors()
def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    mode: str = "static",
    *,
    weight_bits: int = 8,
    group_size: int = 32,
    inplace: bool = False,
    check_ranges: bool = True,
    forward: Forward | None = None,
    merge_ranks: bool = True,
    qconfig_mapping: QConfigMapping | Config | None = None,
    equalize: bool | None = None,
    smooth: bool | None = None,
    search_ranges: bool | None = None,
    compensate: bool | None = None,
    correct_bias: bool | None = None,
) -> nn.Module:
    """Prepares, calibrates and converts with the best defaults. The first batch is the example.

    `mode` is `"static"`, `"dynamic"` or `"weight_only"`. The last two quantize linear layers and
    embeddings, and read only the first few batches. Weight-only takes `weight_bits=4`, with a scale
    for each `group_size` weights. A `qconfig_mapping` takes the place of these three.

    The last five switch the passes of those names on or off. By default each runs where it helps.

    With `inplace`, `model` itself is converted, and each float weight is freed as its layer is
    done. If the example or calibration fails, it is left as it was. `check_ranges` is that of
    `convert_fx`, and `forward` and `merge_ranks` are those of `calibrate`.
    """
    mapping = mapping_for(mode, weight_bits, group_size, qconfig_mapping)
    chosen = Techniques(equalize, smooth, search_ranges, compensate, correct_bias)
    check_model(model)
    data = Batches(batches)
    example = first_call(model, data.first, forward)
    with restored_on_failure(model) if inplace else contextlib.nullcontext():
        try:
            model = _prepared_on_batch(model, example, mapping, inplace)
        except CaptureError as error:
            error.add_note(f"The example was the first batch. {BATCH_FORMS}")
            raise
        apply(
            chosen, model, Sample(model, data, forward, merge_ranks and has_other_ranks()), inplace
        )
        if any(graph._fxq_plan.edges for _, graph in graphs_in(model)):
            calibrate(model, data, forward=forward, merge_ranks=merge_ranks)
        grids = pipeline.read_calibration(model)
        if inplace:  # later on there is no way back
            check_convertible(model)
    gc.collect()  # the tracer's remains refer to the weights
    pipeline.convert(move_to_cpu(model), grids, Lowering("", False, check_ranges), reference=False)
    release_freed_memory()
    return _finished(model)
