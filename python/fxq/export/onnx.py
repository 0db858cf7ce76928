"""Exports a converted model with torch's exporter, after the QDQ lowering."""

import importlib.util
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import buffers_of, tree_map
from fxq.capture.copying import deep_copy
from fxq.errors import CaptureError, ConfigError, FileError, warn
from fxq.export.onnx_dialect import Matrix, OnnxDialect
from fxq.export.onnx_ops import lowering_of
from fxq.io.drafts import replacing
from fxq.nn.quantized.experts import Experts
from fxq.nn.quantized.layers import LiveWeights
from fxq.nn.quantized.recurrent import INT8_CLASSES
from fxq.nn.quantized.tensor_subclass import DequantizedWeight
from fxq.ops.weights import per_input
from fxq.paths import PRIVATE, fetch, where
from fxq.runtime.graph_module import graphs_in
from fxq.runtime.state import state_of
from fxq.tracking.calls import Call, signature_of

OPSET = 20
_MAX_BYTES = 2**31 - 2**20  # of a protobuf message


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


def _lowered(model: nn.Module) -> nn.Module:
    """A copy that shares the model's tensors."""
    model = deep_copy(model, known={id(t): t for t in (*model.parameters(), *model.buffers())})
    for module in list(model.modules()):
        _spell_subclasses(module)
    for _, graph in list(graphs_in(model)):
        dialect = OnnxDialect(graph)
        state_of(graph).is_guarded = False  # its layers have changed their classes
        for node in graph.graph.find_nodes(op="call_module"):
            if lower := lowering_of(module := fetch(graph, str(node.target))):
                dialect.replace([node], partial(lower, dialect, module), node.args)
        graph.recompile()
    return model.eval()


def _dynamic_batch(model: nn.Module, example: Call) -> tuple[Any, ...]:
    def shape(value: object) -> Any:
        return {0: "batch"} if isinstance(value, Tensor) and value.dim() else None

    bound = example.on(signature_of(model).bind)
    return tuple(tree_map(shape, value) for value in bound.arguments.values())


def _warn_of_fixed_batch(program: "torch.onnx.ONNXProgram") -> None:
    inputs = program.model.graph.inputs
    if fixed := [str(x.name) for x in inputs if x.shape and isinstance(x.shape[0], int)]:
        warn(f"The model's code fixes dimension 0 of {', '.join(fixed)}, so it is not dynamic.")


def _strip(program: "torch.onnx.ONNXProgram") -> None:
    """The exporter notes stack traces, which hold this machine's paths and much of the size."""
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
        for value in (*node.inputs, *node.outputs):
            if value is not None:
                value.metadata_props.clear()
    program.model.graph.metadata_props.clear()


def export(
    model: nn.Module,
    example: Call,
    path: str | os.PathLike[str],
    dynamic_shapes: Any,
    names: dict[str, Any],
) -> None:
    _check_exportable(model)
    if sum(t.nbytes for t in (*model.parameters(), *model.buffers())) > _MAX_BYTES:
        raise FileError("An ONNX file holds at most 2 GB. Ship this model with fxq.save.")
    with replacing(path) as draft:
        try:
            program = torch.onnx.export(
                _lowered(model),
                example.fresh().args,
                kwargs=example.fresh().kwargs,
                dynamic_shapes=dynamic_shapes or _dynamic_batch(model, example),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
                **names,
            )
        except (torch.onnx.OnnxExporterError, TypeError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise CaptureError(
                f"torch's exporter cannot take this model with this example: {cause:.300}"
            ) from error
        assert program is not None
        _strip(program)
        draft.write_bytes(program.model_proto.SerializeToString())
    if dynamic_shapes is None:
        _warn_of_fixed_batch(program)
