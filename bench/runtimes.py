"""Other runtimes as peers, each with its own quantizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

Runner = Callable[..., Tensor]

onnxruntime.disable_telemetry_events()


def onnx_session(path: Path, optimized: Path | None = None) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.optimized_model_filepath = str(optimized or "")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def export_float(model: nn.Module, example: Tensor, path: Path) -> None:
    options: dict[str, Any] = {"input_names": ["x"], "external_data": False, "verbose": False}
    torch.onnx.export(model, (example,), path, dynamic_shapes=({0: "batch"},), **options)


class _Batches:
    def __init__(self, batches: list[Tensor]) -> None:
        self._feeds = ({"x": batch.numpy()} for batch in batches)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def ort_quantize(model: nn.Module, batches: list[Tensor], path: Path) -> None:
    """Per channel, with the 7-bit weights that it needs to be right on CPUs without VNNI."""
    export_float(model, batches[0], source := path.with_suffix(".float.onnx"))
    options = {"per_channel": True, "reduce_range": True}
    quantization.quantize_static(
        source, path, _Batches(batches), activation_type=quantization.QuantType.QUInt8, **options
    )
