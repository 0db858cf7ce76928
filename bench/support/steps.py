"""Training steps to time: a model, a batch, an optimizer, and each rival's way to prepare it."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fxq
from bench.support import memory
from bench.support.timing import in_turns

Prepare = Callable[[nn.Module, Tensor], nn.Module]
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)


def in_float(model: nn.Module, example: Tensor) -> nn.Module:
    return model


def with_fxq(
    model: nn.Module,
    example: Tensor,
    qconfig: fxq.QConfig = fxq.get_default_qat_qconfig(),  # noqa: B008
) -> nn.Module:
    return fxq.prepare_qat_fx(model, {"": qconfig}, (example,))


def bert(width: int, depth: int) -> nn.Module:
    import transformers

    sizes = {"num_attention_heads": max(2, width // 64), "intermediate_size": 4 * width}
    vocabulary = {"vocab_size": 128} if width < 64 else {}
    config: Any = transformers.BertConfig
    return transformers.BertForSequenceClassification(
        config(hidden_size=width, num_hidden_layers=depth, **sizes, **vocabulary)
    )


def llama(width: int, depth: int, vocabulary: int) -> nn.Module:
    import transformers

    config: Any = transformers.LlamaConfig
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    return transformers.LlamaForCausalLM(
        config(num_hidden_layers=depth, use_cache=False, **sizes, **heads)
    )


@dataclass(frozen=True)
class Training:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of a batch of images, or of tokens
    optimizer: Callable[..., torch.optim.Optimizer] = SGD
    autocast: bool = False

    def step(self, prepare: Prepare, device: str = "cpu") -> Callable[[], None]:
        torch.manual_seed(0)
        x = torch.randn(self.shape) if len(self.shape) > 2 else torch.randint(128, self.shape)
        x = x.to(device)
        model = prepare(self.model().to(device).train(), x[:2])
        optimizer = self.optimizer(model.parameters())
        narrowed = partial(torch.autocast, x.device.type, torch.bfloat16, cache_enabled=False)

        @torch.enable_grad()
        def step() -> None:
            optimizer.zero_grad()
            with narrowed() if self.autocast else contextlib.nullcontext():
                y = model(x)
                y = getattr(y, "logits", y).flatten(0, -2)
                loss = F.cross_entropy(y, x.new_zeros(len(y), dtype=torch.int64))
            del y
            loss.backward()
            optimizer.step()

        return step

    def _peak_megabytes(self, prepare: Prepare, device: str) -> float:
        warnings.simplefilter("ignore")
        torch.optim.SGD([torch.zeros(1)], 1).step()  # its first use imports much of torch
        with torch.device("meta"):
            self.model()  # as this does of its library
        before = memory.resident()
        step = self.step(prepare, device)
        for _ in range(3):
            step()
        if device != "cpu":
            return torch.accelerator.max_memory_allocated() / 1e6
        return (memory.peak() - before) / 1e6

    def peak_megabytes(self, prepare: Prepare, device: str = "cpu") -> float:
        """Of the model, its optimizer and three steps. On a CPU, a new process's growth."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(self._peak_megabytes, prepare, device).result()


def time_and_memory(
    name: str, training: Training, rivals: dict[str, Prepare], device: str
) -> Iterator[tuple[str, ...]]:
    """Two rows of a table. The first rival is float."""
    steps = {rival: training.step(prepare, device) for rival, prepare in rivals.items()}
    times = in_turns(steps, 7, 1 if device == "cpu" else 20, device)
    cells = [f"{times.ms(rival)} ({times.ratio(rival, to='float'):.2f}x)" for rival in rivals]
    yield f"{name}: time", times.ms("float"), *cells[1:]
    del steps
    first, *peaks = (training.peak_megabytes(prepare, device) for prepare in rivals.values())
    yield (
        f"{name}: peak memory",
        f"{first:.0f} MB",
        *(f"{p:.0f} MB ({p / first:.2f}x)" for p in peaks),
    )
