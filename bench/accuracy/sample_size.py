"""What more tokens give at 4 bits in groups of 32, the embedding and the head included."""

from collections.abc import Collection, Iterator
from pathlib import Path

import transformers

import fxq
from bench.support.tasks import wikitext

_WINDOWS = (16, 128)
HEADER = ("Perplexity (KL from float)", "8,192 tokens", "65,536 tokens")


def _cell(name: str, data: Path, windows: int) -> str:
    task = wikitext(f"HuggingFaceTB/{name}", windows)(data, 1)
    baseline, _ = task.text(task.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(f"HuggingFaceTB/{name}")
    perplexity, kl = task.text(fxq.quantize(model, task.calibration, weight_bits=4).float())
    return f"{perplexity / baseline:.3f}x ({kl:.3f})"


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    for name in ("SmolLM2-135M-Instruct", "SmolLM2-135M") if "SmolLM2" in models else ():
        yield name, *(_cell(name, data, windows) for windows in _WINDOWS)
