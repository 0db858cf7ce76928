"""The verbs. None of them changes the model that it is given."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxq.backends.config import BackendConfig
from fxq.backends.native import as_backend
from fxq.calibration import Batches, Forward, first_call, run_batches
from fxq.capture.calls import example_call
from fxq.capture.copying import check_model, deep_copy, working_copy
from fxq.capture.model import capture
from fxq.capture.normalise import normalise
from fxq.config.mapping import QConfigMapping, as_mapping, get_default_qconfig_mapping
from fxq.config.resolve import check_names, resolve_qconfigs
from fxq.errors import ConfigError, FxqWarning, check_choice
from fxq.inspection import summary
from fxq.nn.graph_module import GraphModule, graphs_in
from fxq.nn.module_index import ModuleIndex
from fxq.ops.native import engines
from fxq.passes.calibrated import calibrated_graphs, remove_observers
from fxq.passes.fold import fold_all_norms, fold_matches
from fxq.passes.lower import Lowering, lower
from fxq.passes.match import Matcher
from fxq.passes.observe import insert_observers
from fxq.passes.planner import Planner
from fxq.passes.retire import retire_float_weights


@contextlib.contextmanager
def _ordinary_tensors() -> Iterator[None]:
    """Results hold tensors that can be loaded into later, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _graphs(model: nn.Module) -> list[GraphModule]:
    return [graph for _, graph in graphs_in(model)]


def _check_prepared(verb: str, model: nn.Module) -> None:
    if not hasattr(model, "_fxq_survey"):
        raise ConfigError(f"{verb} takes the result of prepare_fx, not a {type(model).__name__}.")
    if any(graph._fxq_plan.is_lowered for graph in _graphs(model)):
        raise ConfigError(
            f"{verb} takes the result of prepare_fx, but this one is already converted."
        )


def _no_custom_config(name: str, value: object) -> None:
    if value:
        raise ConfigError(f"{name} has no options yet. Leave it out.")


@_ordinary_tensors()
def prepare_fx(
    model: nn.Module,
    qconfig_mapping: QConfigMapping | Mapping[str, Any],
    example_inputs: tuple[Any, ...] | None = None,
    prepare_custom_config: None = None,
    backend_config: BackendConfig | Mapping[str, Any] | None = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Returns a copy of `model` in eval mode, with observers, ready for calibration.

    `example_inputs` and `example_kwargs` are the arguments of one real call, and are required. They
    show which values are floating-point tensors, and do not count as calibration data.
    """
    mapping, backend = as_mapping(qconfig_mapping), as_backend(backend_config)
    _no_custom_config("prepare_custom_config", prepare_custom_config)
    example = example_call(example_inputs, example_kwargs)
    model = working_copy(model)
    index = ModuleIndex(model)
    check_names(mapping, index)
    model, survey = capture(model, index, example)
    resolve_qconfigs(model, mapping, index)
    for graph in _graphs(model):
        found = Matcher(graph.graph, normalise(graph), backend)
        origins = fold_matches(graph, found.matches)
        plan = Planner(graph, found.matches).make(found.reasons, origins)
        insert_observers(graph, plan)
    vars(model)["_fxq_survey"] = survey
    return model


@_ordinary_tensors()
def convert_fx(
    prepared: nn.Module,
    convert_custom_config: None = None,
    *,
    debug: bool = False,
    engine: str | None = None,
) -> nn.Module:
    """Returns the int8 form of a calibrated model, which can go on being calibrated.

    With `debug`, the result runs each int8 op's definition in plain PyTorch, and gives the same
    bits. Without an `engine`, it uses the best one on whichever machine it runs.
    """
    _check_prepared("convert_fx", prepared)
    _no_custom_config("convert_custom_config", convert_custom_config)
    if engine is not None:
        check_choice("engine on this machine", engine, engines())
    model = deep_copy(prepared).eval()
    lowering = Lowering(engine or "", debug)
    calibrated = calibrated_graphs(_graphs(model))
    for graph in _graphs(model):
        grids = remove_observers(graph)
        if graph in calibrated:
            lower(graph, grids, lowering)
    retire_float_weights(model, lowering)
    return model.requires_grad_(False)


@_ordinary_tensors()
def fuse_fx(model: nn.Module) -> nn.Module:
    """Returns a float copy of `model` in eval mode, with batch norms folded into their layers."""
    model = working_copy(model)
    model, _ = capture(model, ModuleIndex(model), None)
    for graph in _graphs(model):
        fold_all_norms(graph)
    return model


def calibrate(
    prepared: nn.Module, batches: Iterable[Any], *, forward: Forward | None = None
) -> None:
    """Runs `batches` through a prepared model, so that its observers learn their ranges.

    A batch is a tensor, a tuple or list of arguments, a mapping of keyword arguments, or an
    `(inputs, labels)` pair if `forward` takes one input. `forward(model, batch)` covers the rest.
    """
    _check_prepared("calibrate", prepared)
    run_batches(prepared, Batches(batches), forward)


def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    mode: str = "static",
    *,
    forward: Forward | None = None,
) -> nn.Module:
    """Prepares, calibrates and converts with the best defaults. The first batch is the example."""
    check_choice("mode", mode, ["static"])
    check_model(model)
    data = Batches(batches)
    example = first_call(model, data.first, forward)
    mapping = get_default_qconfig_mapping()
    prepared = prepare_fx(model, mapping, example.args, example_kwargs=example.kwargs)
    run_batches(prepared, data, forward)
    quantized = convert_fx(prepared)
    if summary(quantized).int8_mac_fraction == 0:
        message = "Nothing in this model runs in int8. print(fxq.summary(model)) says why."
        warnings.warn(message, FxqWarning, stacklevel=2)
    return quantized
