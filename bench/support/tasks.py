"""Pretrained models, each with its calibration data and a way to score it against float."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

from bench.support.models import photos

_WINDOW, _CALIBRATION_WINDOWS = 512, 16


def _sqnr(got: Tensor, wanted: Tensor) -> float:
    # Adding a constant to all logits changes no prediction, so it counts as neither.
    signal, noise = (y - y.mean(1, keepdim=True) for y in (wanted, got - wanted))
    return float(20 * (signal.norm() / noise.norm()).log10())


@dataclass
class Task:
    model: nn.Module
    calibration: list[Any]
    batches: list[Any]
    labels: Tensor
    is_pooled: bool = False  # its result is the first token's state

    def logits(self, model: Callable[..., Any], batch: Any) -> Tensor:
        result = model(**batch) if isinstance(batch, dict) else model(batch)
        if self.is_pooled:
            return getattr(result, "last_hidden_state", result)[:, 0]
        hidden = getattr(result, "last_hidden_state", None)
        return getattr(result, "logits", result if hidden is None else hidden.flatten(0, 1)).float()

    @cached_property
    def wanted(self) -> list[Tensor]:
        return [self.logits(self.model, batch) for batch in self.batches]

    def _results(self, model: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        got = self.wanted if model is self.model else [self.logits(model, b) for b in self.batches]
        return torch.cat(got), torch.cat(self.wanted)

    def sqnr(self, model: Callable[..., Any]) -> float:
        return _sqnr(*self._results(model))

    def classes(self, model: Callable[..., Any]) -> tuple[float, float, float]:
        """Top-1, agreement with float, and the SQNR of the logits."""
        got, wanted = self._results(model)
        shares = ((got.argmax(1) == c).double().mean() for c in (self.labels, wanted.argmax(1)))
        top1, agreement = map(float, shares)
        return top1, agreement, _sqnr(got, wanted)

    def cosine(self, model: Callable[..., Any]) -> float:
        return float(torch.cosine_similarity(*self._results(model)).mean())

    def next_tokens(self, model: Callable[..., Any]) -> float:
        """How often it picks float's token, after float's earlier ones."""
        pairs = zip(self.batches, self.wanted, strict=True)
        same = (self.logits(model, b).argmax(2) == wanted.argmax(2) for b, wanted in pairs)
        return float(torch.cat(list(same), 1).double().mean())

    def text(self, model: Callable[..., Any]) -> tuple[float, float]:
        """Perplexity, and the KL divergence from float's predictions."""
        losses, divergences = [], []
        for batch, wanted, ids in zip(self.batches, self.wanted, self.labels, strict=True):
            got = wanted if model is self.model else self.logits(model, batch)
            got, wanted = (logits[0, :-1].log_softmax(1) for logits in (got, wanted))
            losses.append(nn.functional.nll_loss(got, ids[1:]))
            divergences.append((wanted.exp() * (wanted - got)).sum(1).mean())
        return float(torch.stack(losses).mean().exp()), float(torch.stack(divergences).mean())


def _images(model: nn.Module, data: Path, every: int, *statistics: tuple[float, ...]) -> Task:
    calibration, _ = photos(data / "imagenet/calibration", 1, *statistics)
    return Task(model.eval(), calibration, *photos(data / "imagenet/eval", every, *statistics))


def _timm(name: str) -> Callable[[Path, int], Task]:
    return lambda data, every: _images(timm.create_model(name, pretrained=True), data, every)


def _vit(data: Path, every: int) -> Task:
    name = "google/vit-base-patch16-224"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return _images(model, data, every, (0.5,) * 3, (0.5,) * 3)


def _dinov2(data: Path, every: int) -> Task:
    task = _images(transformers.AutoModel.from_pretrained("facebook/dinov2-small"), data, every)
    return replace(task, is_pooled=True)


def _labelled_sentences(path: Path) -> list[list[str]]:
    rows = (line.split("\t") for line in path.read_text().splitlines())
    return [row for row in rows if row[-1].isdigit()]


def _translation(data: Path, every: int) -> Task:
    """Into German. The float model's own translations are the decoder's inputs."""
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, use_cache=False).eval()

    def read(split: str, count: int) -> Iterator[dict[str, Tensor]]:
        for text, _ in _labelled_sentences(data / f"sst2/{split}.tsv")[:count]:
            ids = tokenizer(f"translate English to German: {text}", return_tensors="pt").input_ids
            answer = model.generate(ids, max_new_tokens=48, use_cache=True)
            yield {"input_ids": ids, "decoder_input_ids": answer[:, :-1]}

    return Task(model, list(read("train", 64)), list(read("dev", 128 // every)), torch.empty(0))


def _sst2(data: Path, every: int) -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def read(split: str) -> tuple[list[Any], Tensor]:
        labelled = _labelled_sentences(data / f"sst2/{split}.tsv")
        encoded = (tokenizer(text, return_tensors="pt") for text, _ in labelled)
        batches = [{"input_ids": e.input_ids, "attention_mask": e.attention_mask} for e in encoded]
        return batches, torch.tensor([int(label) for _, label in labelled])

    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    batches, labels = read("dev")
    return Task(model, read("train")[0], batches[::every], labels[::every])


def wikitext(
    name: str, calibration_windows: int = _CALIBRATION_WINDOWS
) -> Callable[[Path, int], Task]:
    def task(data: Path, every: int) -> Task:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)

        def windows(split: str, count: int) -> Tensor:
            """Spread evenly over the text."""
            ids = torch.tensor(tokenizer((data / f"wikitext2/{split}.txt").read_text()).input_ids)
            whole = ids.unfold(0, _WINDOW, _WINDOW)
            return whole[:: len(whole) // count][:count]

        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        model.config.use_cache = False  # which the peers' exporter cannot return
        pair = windows("valid", calibration_windows), windows("test", 16)[::every]
        calibration, batches = ([{"input_ids": ids[None]} for ids in part] for part in pair)
        return Task(model, calibration, batches, pair[1])

    return task


# Each takes the folder of data, and `n` to evaluate on only every nth sample.
TASKS: dict[str, Callable[[Path, int], Task]] = {
    "ResNet-18": _timm("resnet18.a1_in1k"),
    "ResNet-50": _timm("resnet50.a1_in1k"),
    "MobileNetV3-S": _timm("mobilenetv3_small_100.lamb_in1k"),
    "EfficientNet-B0": _timm("efficientnet_b0.ra_in1k"),
    "ViT-B": _vit,
    "DINOv2-S": _dinov2,
    "Flan-T5": _translation,
    "DistilBERT": _sst2,
    "GPT-2": wikitext("openai-community/gpt2"),
    "SmolLM2": wikitext("HuggingFaceTB/SmolLM2-135M-Instruct"),
}
MODES: dict[str, dict[str, Any]] = {
    "static": {"mode": "static"},
    "dynamic": {"mode": "dynamic"},
    "8-bit weights": {"mode": "weight_only"},
    "4-bit weights": {"mode": "weight_only", "weight_bits": 4},
}
