"""The defaults of `quantize`, with each technique in turn switched the other way."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fxq
from bench.support.tasks import MODES, TASKS

_NAMES = ("equalize", "smooth", "search_ranges", "compensate", "correct_bias")
HEADER = ("Model", "None", "Default", *(f"`{name}`" for name in _NAMES))


class _Run(NamedTuple):
    name: str
    mode: str
    batches: int  # to calibrate on
    every: int  # it is evaluated on one sample in so many
    idle: str  # the technique that has no layer to work on


_RUNS = (
    _Run("ResNet-18", "static", 2, 8, "smooth"),
    _Run("MobileNetV3-S", "static", 8, 8, "smooth"),
    _Run("ViT-B", "static", 1, 32, "equalize"),
    _Run("DistilBERT", "dynamic", 128, 4, "equalize"),
    _Run("GPT-2", "4-bit weights", 4, 4, "equalize"),
)


def _row(run: _Run, data: Path) -> Iterator[str]:
    task = TASKS[run.name](data, run.every)
    if run.name in ("ViT-B", "DistilBERT"):
        # A few borderline samples decide the error of their logits, so their hidden states serve.
        task.model = task.model.get_submodule(str(task.model.base_model_prefix))

    def score(**choices: Any) -> str:
        model = fxq.quantize(
            task.model, task.calibration[: run.batches], **MODES[run.mode], **choices
        )
        if task.labels.dim() > 1:
            return f"KL {task.text(model)[1]:.3f}"
        return f"{task.sqnr(model):.1f} dB"

    yield from (f"{run.name}, {run.mode}", score(**dict.fromkeys(_NAMES, False)), score())
    for name in _NAMES:
        turns_on = name == "search_ranges" and run.mode != "4-bit weights"
        yield (
            ""
            if name == run.idle
            else f"{'on' if turns_on else 'off'}: {score(**{name: turns_on})}"
        )


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    return (tuple(_row(run, data)) for run in _RUNS if run.name in models)
