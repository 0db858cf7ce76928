"""Exports a converted model with torch's exporter, after the QDQ lowering."""

import importlib.util
import io
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Kwargs, buffers_of
from fxq.capture.copying import deep_copy
from fxq.errors import CaptureError, ConfigError, warn
from fxq.export.onnx_dialect import Matrix, OnnxDialect
from fxq.export.onnx_ops import lowering_of
from fxq.export.tensorrt import TensorRtDialect, check_for_tensorrt
from fxq.io.drafts import replacing
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import LiveWeights
from fxq.nn.quantized.recurrent import INT8_CLASSES
from fxq.nn.quantized.tensor_subclass import DequantizedWeight
from fxq.nn.quantized.weight_only import WeightOnly
from fxq.ops.weights import per_input
from fxq.paths import PRIVATE, fetch, where
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import state_of
from fxq.tracking.calls import Call, signature_of

OPSET, OPSET_WITH_INT4 = 20, 21


def _obstacles(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        owner = where(path.partition(PRIVATE)[0].rstrip("."))
        if isinstance(module, LiveWeights):
            yield f"a layer in {owner} computes its weight on each call"
        elif isinstance(module, Experts):
            yield f"{owner} has a stack of experts"
        elif isinstance(module, (*INT8_CLASSES.values(),)):
            yield f"{owner} has a recurrent layer"


def _check_exportable(model: nn.Module) -> None:
    for package in ("onnx", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f'export_onnx needs {package}. Install fxq with its extra, "[onnx]".')
    for obstacle in _obstacles(model):
        raise ConfigError(
            f"export_onnx has no int8 form for this model: {obstacle}. Set that layer's qconfig to "
            "None, or ship the model with fxq.save."
        )


def _read_weight(name: str, like: DequantizedWeight, module: nn.Module) -> Tensor:
    weight, layer = module.get_submodule(f"{PRIVATE}_{name}")(), like.layer
    if layer.smoothing is not None:
        weight = weight * per_input(layer.smoothing, weight, slice(None))
    return layer.as_stored_in_float(weight).to(like.dtype)


def _spell_subclasses(module: nn.Module) -> None:
    """Gives the functional weights of a module as DequantizeLinear of their integers."""
    found = {k: v for k, v in vars(module).items() if isinstance(v, DequantizedWeight)}
    readers = {}
    for name, like in found.items():
        if buffers_of(like.layer).get("input_grid") is None:
            module.add_module(f"{PRIVATE}_{name}", Matrix(like.layer))
            readers[name] = property(partial(_read_weight, name, vars(module).pop(name)))
    if readers:
        module.__class__ = type(type(module).__name__, (type(module),), readers)


def _lowered(model: nn.Module, dialect_class: type[OnnxDialect]) -> nn.Module:
    """A copy that shares the model's tensors."""
    model = deep_copy(model, known={id(t): t for t in (*model.parameters(), *model.buffers())})
    for module in list(model.modules()):
        _spell_subclasses(module)
    for _, graph in list(graphs_in(model)):
        dialect = dialect_class(graph)
        state_of(graph).is_guarded = False  # its layers have changed their classes
        for node in graph.graph.find_nodes(op="call_module"):
            if lower := lowering_of(module := fetch(graph, str(node.target)), dialect.keeps_bytes):
                dialect.replace([node], partial(lower, dialect, module), node.args)
        graph.recompile()
    return model.eval()


def _in_order_of_call(model: nn.Module, call: Call, shapes: Any) -> Any:
    """The exporter pairs shapes with the file's inputs by position, to name their dimensions."""
    names = call.on(signature_of(model).bind).arguments
    if not call.kwargs or len(shapes) != len(names):
        return shapes
    named = shapes if isinstance(shapes, dict) else dict(zip(names, shapes, strict=True))
    positional = signature_of(model).bind_partial(*call.args).arguments
    return {name: named[name] for name in (*positional, *call.kwargs, *named) if name in named}


def _exported(model: nn.Module, example: Call, shapes: Any, options: Kwargs) -> Any:
    call = example.fresh()
    try:
        return torch.onnx.export(
            model,
            call.args,
            kwargs=call.kwargs,
            dynamic_shapes=_in_order_of_call(model, call, shapes),
            dynamo=True,
            verbose=False,
            **options,
        )
    except (torch.onnx.OnnxExporterError, TypeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CaptureError(
            f"torch's exporter cannot take this model with this example: {cause:.300}"
        ) from error


def _without_branches(model: nn.Module, example: Call, free: set[Any], options: Kwargs) -> Any:
    from fxq.export.onnx_branches import noting_branches
    from fxq.export.onnx_shapes import branching_places, dynamic_shapes_for

    while True:
        with noting_branches() as branches:
            program = _exported(model, example, dynamic_shapes_for(model, example, free), options)
        if not (
            fixed := free & branching_places(model, example, program.exported_program, branches)
        ):
            return program.model
        free = free - fixed


def _with_free_sizes(model: nn.Module, example: Call, options: Kwargs) -> Any:
    """Every dimension varies, unless the model's code fixes it or branches on it."""
    from fxq.export.onnx_shapes import SizeTooComplexError, free_places, limit_formulas

    limit_formulas(model)
    every = free_places(example)
    batch = {place for place in every if not place[1]}
    for free in (every, batch, every - batch, set()) if batch != every else (every, set()):
        try:
            graph = _without_branches(model, example, free, options)
            break
        except (CaptureError, SizeTooComplexError):
            if not free:
                raise
    if every - batch - free:
        warn(
            "The file's sizes are fixed, since the model uses them in a way that torch cannot "
            "export, or only in many minutes. dynamic_shapes= chooses others."
        )
    if names := [
        str(x.name) for x in graph.graph.inputs if x.shape and isinstance(x.shape[0], int)
    ]:
        warn(
            f"The model's code fixes dimension 0 of {', '.join(names)}, or branches on it, so it "
            "is not dynamic. dynamic_shapes= keeps the example's branch at every size."
        )
    return graph


def _is_written_for_tracing(model: nn.Module) -> bool:
    """torchvision's detectors branch on values, and have other code for the older exporter.

    That one would silently fix the branches of any other model.
    """
    classes = (cls for module in model.modules() for cls in type(module).__mro__)
    return any(cls.__module__.startswith("torchvision.models.detection.") for cls in classes)


def _traced(model: nn.Module, example: Call, options: Kwargs) -> Any:
    import onnx
    import onnx_ir

    call, file = example.fresh(), io.BytesIO()
    tensors = [x for x in call.leaves() if isinstance(x, Tensor)]
    names = options["input_names"] or [f"input_{i}" for i in range(len(tensors))]
    axes = {
        name: {x.dim() - 2: "height", x.dim() - 1: "width"}
        for name, x in zip(names, tensors, strict=False)
    }
    options = {**options, "input_names": names, "dynamic_axes": axes, "dynamo": False}
    try:
        torch.onnx.export(model, call.args, file, kwargs=call.kwargs, **options)  # type: ignore[arg-type]
    except (RuntimeError, TypeError, ValueError) as error:
        raise CaptureError(
            f"torch's exporter cannot trace this detector: {error!s:.300}"
        ) from error
    return onnx_ir.from_proto(onnx.load_from_string(file.getvalue()))


def export(
    model: nn.Module,
    example: Call,
    path: str | os.PathLike[str],
    target: str | None,
    dynamic_shapes: Any,
    names: Kwargs,
) -> None:
    _check_exportable(model)
    from fxq.export.onnx_file import write

    if target == "tensorrt":
        check_for_tensorrt(model)
    has_int4 = any(isinstance(m, WeightOnly) and m.is_packed for m in model.modules())
    options = {**names, "opset_version": OPSET_WITH_INT4 if has_int4 else OPSET}
    with replacing(path) as draft:
        lowered = _lowered(model, TensorRtDialect if target == "tensorrt" else OnnxDialect)
        if dynamic_shapes is not None:
            graph = _exported(lowered, example, dynamic_shapes, options).model
        elif _is_written_for_tracing(model):
            graph = _traced(lowered, example, options)
        else:
            graph = _with_free_sizes(lowered, example, options)
        write(graph, draft, path)
