"""Exports in ONNX Runtime and OpenVINO, beside fxq itself and each runtime's own quantizer."""

import tempfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

import fxq
from bench.support import runtimes
from bench.support.models import photos
from bench.support.timing import in_turns

HEADER = (
    "Model",
    "Runtime",
    "SQNR",
    "fxq's own",
    "Share in int8",
    "Time",
    "With its own quantizer",
)
_IMAGE_MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "MobileNetV3-S": "mobilenetv3_small_100.lamb_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
}


def _first(run: Any, batch: Any) -> Tensor:
    result = run(**batch) if isinstance(batch, dict) else run(batch)
    return result if isinstance(result, Tensor) else result[0]


def _rows(
    title: str, model: Any, calibration: list[Any], tests: list[Any]
) -> Iterator[tuple[str, ...]]:
    quantized, example = fxq.quantize(model, calibration), calibration[0]
    want, is_text = torch.cat([_first(model, batch) for batch in tests]), isinstance(example, dict)

    def sqnr(run: Any) -> str:
        error = torch.cat([_first(run, batch) for batch in tests]) - want
        return f"{20 * (want.norm() / error.norm()).log10():.1f} dB"

    with tempfile.TemporaryDirectory() as folder:
        args, kwargs = ((), example) if is_text else ((example,), None)
        shares = fxq.export_onnx(
            quantized, args, path := Path(folder, "model.onnx"), example_kwargs=kwargs
        )
        one = {name: x[:1] for name, x in example.items()} if is_text else example[:1]
        singles = (
            [{k: x[:1] for k, x in batch.items()} for batch in calibration]
            if is_text
            else calibration
        )
        theirs = (
            runtimes.ort_dynamic(model, one) if is_text else runtimes.ort_static(model, calibration)
        )
        pairs = {
            "onnxruntime": (runtimes.onnx_session(path), theirs),
            "openvino": (runtimes.openvino_session(path), runtimes.nncf_static(model, singles)),
        }
    for name, (ours, own) in pairs.items():
        calls = {"ours": partial(_first, ours, one), "own": partial(_first, own, one)}
        times = in_turns(calls, 9, 8, pause=0.1)
        cells = (
            f"{shares[name]:.0%}",
            times.ms("ours"),
            f"{times.ms('own')} ({times.ratio('ours', 'own'):.2f}x)",
        )
        yield title, name, sqnr(ours), sqnr(quantized), *cells


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    calibration, tests = (
        photos(data / "imagenet" / part, 4)[0][:4] for part in ("calibration", "eval")
    )
    for title in (title for title in _IMAGE_MODELS if title in models):
        model = timm.create_model(_IMAGE_MODELS[title], pretrained=True).eval()
        yield from _rows(title, model, calibration, tests)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokenize = partial(tokenizer, return_token_type_ids=False)
    lines = (data / "wikitext2" / "valid.txt").read_text().splitlines()
    texts = [line for line in lines if len(line) > 600]
    options = {"truncation": True, "max_length": 64, "return_tensors": "pt"}
    batches = [dict(tokenize(texts[i : i + 8], **options)) for i in range(0, 96, 8)]
    yield from _rows(
        "MiniLM-L6", transformers.AutoModel.from_pretrained(name).eval(), batches[:8], batches[8:]
    )
