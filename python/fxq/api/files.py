"""The verbs that save, load and export a converted model."""

import contextlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxq._torch import uncompiled
from fxq.analysis.runtimes import RULES, int8_share
from fxq.analysis.summary import Summary, summary_of
from fxq.api.common import ordinary_tensors
from fxq.api.convert import chosen_engine, convert_fx, finished
from fxq.api.saving import described
from fxq.capture.copying import check_model, hollow_copy
from fxq.errors import ConfigError, FileError, FxqError, FxqWarning, check_choice, check_type
from fxq.export import onnx as onnx_export
from fxq.io import container, folders, reading
from fxq.io.values import Malformed
from fxq.ir.plan import ModelPlan
from fxq.runtime.deferred import check_built
from fxq.runtime.graph_module import check_unchanged
from fxq.runtime.state import find_model_plan
from fxq.tracking.calls import example_call

Path = str | os.PathLike[str]


def _check_path(path: object) -> None:
    check_type("path", path, (str, os.PathLike), "a file name")


def _plan_of(verb: str, model: nn.Module) -> tuple[nn.Module, ModelPlan]:
    check_built(model)
    model = uncompiled(model)
    whole = find_model_plan(model)
    if whole is None or whole.engine == "reference":
        given = "a reference model" if whole else f"a {type(model).__name__}"
        raise ConfigError(f"{verb} takes the result of quantize or convert_fx, not {given}.")
    return model, whole


@ordinary_tensors()
def save(model: nn.Module, path: Path) -> None:
    """Writes a converted model as one safetensors file. If that fails, an old file is kept."""
    model, whole = _plan_of("save", model)
    _check_path(path)
    if not whole.is_converted:
        raise ConfigError("save takes a converted model. Keep a prepared one as its state_dict.")
    container.write(path, *described(model))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The checksum has held by now, so a description that fails was not written by `save`."""
    try:
        yield
    except (FxqError, FxqWarning, MemoryError):
        raise
    except Exception as error:
        problem = str(error) if isinstance(error, Malformed) else f"{type(error).__name__}: {error}"
        raise FileError(
            f"{os.fspath(path)!r} has a malformed description: {problem:.200}"
        ) from error


@ordinary_tensors()
def load(
    path: Path,
    float_model: nn.Module,
    *,
    engine: str | None = None,
    debug: bool = False,
    trusted: Iterable[Any] = (),
) -> nn.Module:
    """Returns the model that was saved, with the code of `float_model` and none of its weights.

    `float_model` is the same architecture, with any weights or on the meta device. `engine` and
    `debug` are those of `convert_fx`. `trusted` adds to the functions that the file may call.
    """
    _check_path(path)
    check_model(float_model)
    check_type("trusted", trusted, Iterable, "a list of functions and classes")
    chosen = chosen_engine(engine)
    return load_into(hollow_copy(float_model), path, chosen, debug, trusted)


@ordinary_tensors()
def load_into(
    hollow: nn.Module,
    path: Path,
    engine: str = "",
    debug: bool = False,
    trusted: Iterable[Any] = (),
) -> nn.Module:
    with _reading(path), torch.device("cpu"):
        text, tensors = folders.read(pathlib.Path(path))
        return finished(
            reading.build_model(json.loads(text), tensors, hollow, engine, debug, trusted)
        )


def summary_in(path: Path) -> Summary:
    with _reading(path):
        text, _ = folders.read(pathlib.Path(path), with_tensors=False)
        return summary_of(reading.read_summary(json.loads(text)), [])


@ordinary_tensors()
def export_onnx(
    model: nn.Module,
    example_inputs: tuple[object, ...] | None,
    path: Path,
    *,
    example_kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: Any = None,
    input_names: list[str] | None = None,
    output_names: list[str] | None = None,
    target: str | None = None,
) -> dict[str, float]:
    """Writes a model as ONNX, with QuantizeLinear, DequantizeLinear and integer weights.

    A calibrated or trained model is converted first. Each dimension that the model lets vary is
    dynamic, unless `dynamic_shapes` is given. That and the names are those of `torch.onnx.export`.
    The file suits ONNX Runtime and OpenVINO, or with `target="tensorrt"` that.

    It returns for each of those the share of the multiply-accumulates that it will run in int8.
    """
    model, whole = _plan_of("export_onnx", model)
    _check_path(path)
    if target is not None:
        check_choice("target", target, RULES)
    example = example_call(example_inputs, example_kwargs)
    model = model if whole.is_converted else convert_fx(model)
    check_unchanged(model, "exported")
    names = {"input_names": input_names, "output_names": output_names}
    onnx_export.export(model, example, path, target, dynamic_shapes, names)
    runtimes = [target] if target else ["onnxruntime", "openvino"]
    return {runtime: int8_share(model, runtime) for runtime in runtimes}
