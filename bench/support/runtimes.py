"""Other runtimes as peers, each with its own quantizer."""

import copy
import io
import os
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

Runner = Callable[..., Tensor]

onnxruntime.disable_telemetry_events()
os.environ |= {"CI": "true", "NNCF_CI": "1"}  # which OpenVINO and NNCF take for no telemetry


def onnx_session(path: Path, optimized: Path | None = None) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.optimized_model_filepath = str(optimized or "")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(*inputs: Tensor, **named: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, (*inputs, *named.values()), strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _openvino_options() -> dict[str, object]:
    """With float32 for whatever is not int8."""
    return {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}


def openvino_session(path: Path) -> Runner:
    import openvino

    run = openvino.Core().compile_model(path, "CPU", _openvino_options())
    return lambda *inputs, **named: torch.from_numpy(
        run([x.numpy() for x in (*inputs, *named.values())])[0]
    )


def integer_layers(path: Path) -> dict[str, int]:
    """How many of a file's convs and linears each runtime has given an integer kernel."""
    import openvino

    onnx_session(path, optimized := path.with_suffix(".optimized.onnx"))
    fused = ("QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat", "MatMulNBits")
    graph = openvino.Core().compile_model(path, "CPU", _openvino_options()).get_runtime_model()
    kinds = ("Convolution", "Deconvolution", "FullyConnected")
    layers = [op for op in graph.get_ops() if op.get_rt_info()["layerType"].astype(str) in kinds]
    return {
        "onnxruntime": sum(node.op_type in fused for node in onnx.load(optimized).graph.node),
        "openvino": sum(op.get_input_element_type(0).is_integral() for op in layers),
    }


def _export(model: nn.Module, example: Tensor | dict[str, Tensor], path: Path) -> Path:
    options: dict[str, Any] = {"external_data": False, "verbose": False}
    if isinstance(example, dict):
        shapes: Any = {name: {1: "answer" if "decoder" in name else "length"} for name in example}
        torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, **options)
    else:
        shapes = ({0: "batch"},)
        torch.onnx.export(
            model, (example,), path, input_names=["x"], dynamic_shapes=shapes, **options
        )
    return path


class _Batches:
    def __init__(self, batches: list[Tensor]) -> None:
        self._feeds = ({"x": batch.numpy()} for batch in batches)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def ort_quantize(model: nn.Module, batches: list[Tensor], path: Path) -> None:
    """Per channel, with the 7-bit weights that it needs to be right on CPUs without VNNI."""
    source = _export(model, batches[0], path.with_suffix(".float.onnx"))
    options = {"per_channel": True, "reduce_range": True}
    quantization.quantize_static(
        source, path, _Batches(batches), activation_type=quantization.QuantType.QUInt8, **options
    )


def ort_static(model: nn.Module, batches: list[Tensor]) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        ort_quantize(model, batches, path := Path(folder, "model.onnx"))
        return onnx_session(path)


def ort_dynamic(model: nn.Module, example: Tensor | dict[str, Tensor]) -> Runner:
    with tempfile.TemporaryDirectory() as folder:
        source = onnx.load(_export(model, example, Path(folder, "float.onnx")))
        del source.graph.value_info[:]  # its quantizer trips over the exporter's shapes
        path = Path(folder, "model.onnx")
        kinds = ["MatMul", "Gemm", "Gather"]  # it has no kernel for the conv that it would write
        quantization.quantize_dynamic(source, path, kinds, per_channel=True, reduce_range=True)
        return onnx_session(path)


class _LastState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def ort_fused_bert(model: Any, example: dict[str, Tensor]) -> Runner:
    """Dynamic too, after its optimizer for transformers, which knows only the older exporter's."""
    from onnxruntime.transformers import optimizer

    model, config = copy.deepcopy(model), model.config
    model.set_attn_implementation("eager")
    axes = {name: {0: "batch", 1: "length"} for name in example}
    options: dict[str, Any] = {
        "input_names": list(example),
        "dynamic_axes": axes,
        "opset_version": 17,
    }
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "float.onnx"), Path(folder, "model.onnx")
        torch.onnx.export(
            _LastState(model).eval(), tuple(example.values()), source, dynamo=False, **options
        )
        sizes = config.num_attention_heads, config.hidden_size
        optimizer.optimize_model(str(source), "bert", *sizes, opt_level=0).save_model_to_file(
            source
        )
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            source, path, per_channel=True, reduce_range=True, extra_options=extra
        )
        return onnx_session(path)


def nncf_static(model: nn.Module, batches: list[Any]) -> Runner:
    """Run by OpenVINO."""
    import nncf
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        source = openvino.Core().read_model(_export(model, batches[0], Path(folder, "float.onnx")))
    if isinstance(batches[0], dict):
        data = nncf.Dataset([{name: x.numpy() for name, x in batch.items()} for batch in batches])
    else:
        data = nncf.Dataset([item.numpy() for batch in batches for item in batch.split(1)])
    kind = nncf.ModelType.TRANSFORMER if hasattr(model, "config") else None
    options = _openvino_options()
    nncf.disable_logging()
    with redirect_stdout(io.StringIO()):  # its progress bars would land in the table
        quantized = nncf.quantize(source, data, model_type=kind)

    if isinstance(batches[0], dict):
        run = openvino.compile_model(quantized, "CPU", options)
        return lambda **named: torch.from_numpy(run({k: x.numpy() for k, x in named.items()})[0])

    @cache
    def compiled_for(shape: torch.Size) -> Any:
        """It is fastest when it knows the shape."""
        quantized.reshape(list(shape))
        return openvino.compile_model(quantized, "CPU", options)

    return lambda x: torch.from_numpy(compiled_for(x.shape)(x.numpy())[0])
