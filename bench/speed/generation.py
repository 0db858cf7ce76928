"""Greedy generation of 32 tokens after a prompt of 16."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import transformers

import fxq
from bench.support.models import tokens
from bench.support.timing import in_turns

_MODES: dict[str, dict[str, Any]] = {
    "dynamic": {"mode": "dynamic"},
    "weight-only, 8 bits": {"mode": "weight_only"},
    "weight-only, 4 bits": {"mode": "weight_only", "weight_bits": 4},
}
_MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
HEADER = ("32 new tokens", "float", *_MODES)


def rows() -> Iterator[tuple[str, ...]]:
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    for title, name in _MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
        models: dict[str, Any] = {
            k: fxq.quantize(model, [tokens(64)], **v) for k, v in _MODES.items()
        }
        prompt = tokens(16)
        calls = {
            k: partial(m.generate, **prompt, **options)
            for k, m in {"float": model, **models}.items()
        }
        times = in_turns(calls, 7)
        cells = (f"{times.ms(mode)} ({times.ratio(mode, to='float'):.2f}x)" for mode in _MODES)
        yield title, times.ms("float"), *cells
