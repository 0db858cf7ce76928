"""A Llama of 1.2 billion random bfloat16 weights, quantized in place: its memory, and the time."""

import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from torch import nn

import fxq
from bench.support import memory

HEADER = ("Llama, 1.2B", "Float", "Peak in `quantize`", "After it has run", "Time to quantize")
MODES: dict[str, dict[str, Any]] = {
    "Weight-only, 8 bits": {"mode": "weight_only"},
    "Weight-only, 4 bits": {"mode": "weight_only", "weight_bits": 4},
    "Dynamic": {"mode": "dynamic"},
    "Static": {"mode": "static"},
}
# The sizes of Llama 3.2 1B.
_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


def llama(**changes: Any) -> nn.Module:
    options = {**_SIZES, **_HEADS, "vocab_size": 128_256, "tie_word_embeddings": True, **changes}
    config = transformers.LlamaConfig(**options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _quantize_and_run(model: Any, options: dict[str, Any]) -> tuple[float, int]:
    """The seconds that quantizing takes, and the peak memory until then."""
    batches = [{"input_ids": torch.randint(1000, (1, 16))} for _ in range(2)]
    start = time.perf_counter()
    fxq.quantize(model, batches, inplace=True, **options)
    seconds, peak = time.perf_counter() - start, memory.peak()
    model.generate(**batches[0], min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
    return seconds, peak


def _measure(options: dict[str, Any]) -> tuple[str, ...]:
    # A tiny model first, so that importing what all this needs is not counted.
    _quantize_and_run(llama(hidden_size=64, intermediate_size=64, vocab_size=1000), options)
    before, model = memory.resident(), llama()
    size = sum(parameter.nbytes for parameter in model.parameters())
    memory.reset_peak()
    seconds, peak = _quantize_and_run(model, options)
    grown = (peak - before, memory.resident() - before)
    cells = (f"{count / 1e9:.2f} GB ({count / size:.2f}x)" for count in grown)
    return f"{size / 1e9:.2f} GB", *cells, f"{seconds:.0f} s"


def rows() -> Iterator[tuple[str, ...]]:
    for name, options in MODES.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield name, *pool.submit(_measure, options).result()
