"""Language models on WikiText-2, with each library's defaults."""

from collections.abc import Collection, Iterator
from pathlib import Path

import fxq
from bench.support.peers import ao_dynamic
from bench.support.tasks import MODES, TASKS

_MODES = [mode for mode in MODES if mode != "static"]
HEADER = (
    "Perplexity (KL from float)",
    "float",
    "torch.ao, dynamic",
    *(f"fxq, {m}" for m in _MODES),
)


def rows(data: Path, models: Collection[str]) -> Iterator[tuple[str, ...]]:
    for name in (name for name in ("GPT-2", "SmolLM2") if name in models):
        task = TASKS[name](data, 1)
        baseline, _ = task.text(task.model)
        scores = [task.text(ao_dynamic(task.model))]
        scores += [
            task.text(fxq.quantize(task.model, task.calibration, **MODES[m])) for m in _MODES
        ]
        cells = (f"{perplexity / baseline:.3f}x ({kl:.4f})" for perplexity, kl in scores)
        yield name, f"{baseline:.1f}", *cells
