"""Llama checkpoints of random weights, and what `quantize_pretrained` takes for one."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers

import fxq
from bench.support import memory


class Cost(NamedTuple):
    weights: int
    peak: int  # bytes of the whole process
    seconds: float


def write_llama(folder: Path, **sizes: Any) -> int:
    """Writes a tensor at a time, and returns how many weights there are."""
    config = transformers.LlamaConfig(**sizes)
    config.architectures, config.dtype = ["LlamaForCausalLM"], torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {k: v.shape for k, v in transformers.LlamaForCausalLM(config).named_parameters()}
    pool = (0.02 * torch.randn(1 << 24)).bfloat16()  # drawing billions would take minutes
    for name, shape in shapes.items():
        values = pool.roll(int(torch.randint(len(pool), ()))).repeat(-(-shape.numel() // len(pool)))
        tensor = values[: shape.numel()].view(shape) + (len(shape) == 1)
        safetensors.torch.save_file({name: tensor}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(shape.numel() for shape in shapes.values())


def _quantize(folder: Path, shape: tuple[int, ...], options: dict[str, Any]) -> tuple[int, float]:
    torch.manual_seed(0)
    vocabulary = transformers.AutoConfig.from_pretrained(folder).vocab_size
    batches = [{"input_ids": ids} for ids in torch.randint(vocabulary, shape)]
    transformers.logging.disable_progress_bar()
    _ = transformers.LlamaForCausalLM  # importing it is not to be timed
    start = time.perf_counter()
    fxq.quantize_pretrained(folder, folder / "out", batches, **options)
    return memory.peak(), time.perf_counter() - start


def cost_of(sizes: dict[str, Any], shape: tuple[int, ...], **options: Any) -> Cost:
    """Measures in a new process. `shape` is the sample's batches, rows and tokens."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        weights = write_llama(Path(folder), **sizes)
        return Cost(weights, *pool.submit(_quantize, Path(folder), shape, options).result())
