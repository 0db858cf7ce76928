"""Folder to folder, beside llm-compressor. LLM_COMPRESSOR_PYTHON names a Python that has it."""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import fxq
from bench.support.tasks import Task, wikitext

HEADER = ("4 bits in groups of 64", "Format", "llm-compressor", "fxq", "Time")
_GROUP = 64
_ONLY_THE_BLOCKS = {
    "": fxq.get_weight_only_qconfig(4, _GROUP),
    "module_name": [("lm_head", None), ("model.embed_tokens", None)],
}
# Each with whether it is symmetric, as the peer then is too.
_FORMATS: dict[str, tuple[bool, dict[str, Any]]] = {
    "fxq": (False, {"qconfig_mapping": _ONLY_THE_BLOCKS}),
    "compressed-tensors": (True, {"weight_bits": 4, "group_size": _GROUP}),
}


def _peer(source: str, folder: Path, task: Task, is_symmetric: bool) -> float:
    torch.save(torch.cat([batch["input_ids"] for batch in task.calibration]), folder / "tokens")
    python = os.environ.get("LLM_COMPRESSOR_PYTHON", sys.executable)
    arguments = map(str, (source, folder / "peer", folder / "tokens", _GROUP, is_symmetric))
    command = [python, "-m", "bench.support.llm_compressor", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"llm-compressor failed:\n{result.stderr[-2000:]}")
    return float(result.stdout.split()[-1])


def _cell(task: Task, folder: Path, seconds: float) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    perplexity, kl = task.text(model)
    return f"{perplexity / task.text(task.model)[0]:.3f}x ({kl:.3f}), {seconds:.0f} s"


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    importlib.import_module("fxq.export.compressed_tensors.writing")  # untimed, as the peer's are
    for name in ("SmolLM2-135M", "SmolLM2-360M") if "SmolLM2" in models else ():
        patterns = ["*.json", "*.txt", "model.safetensors"]
        source = snapshot_download(f"HuggingFaceTB/{name}-Instruct", allow_patterns=patterns)
        task = wikitext(source)(data, 1)
        for format, (is_symmetric, options) in _FORMATS.items():
            with tempfile.TemporaryDirectory() as place:
                theirs, start = (
                    _peer(source, folder := Path(place), task, is_symmetric),
                    time.perf_counter(),
                )
                fxq.quantize_pretrained(
                    source, folder / "own", task.calibration, "cpu", format, **options
                )
                ours = time.perf_counter() - start
                cells = _cell(task, folder / "peer", theirs), _cell(task, folder / "own", ours)
            yield name, format, *cells, f"{ours / theirs:.2f}x"
