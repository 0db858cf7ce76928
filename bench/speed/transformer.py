"""Transformers beside llama.cpp and ONNX Runtime, each with its own quantizer."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn

import fxq
from bench.support import llama_cpp, runtimes
from bench.support.models import tokens
from bench.support.timing import Timings, in_turns

HEADER = ("Work", "Peer", "Its time", "fxq", "Ratio", "Weights at memory bandwidth")
_ROUNDS, _PAUSE, _NEW_TOKENS = 9, 0.1, 32
_WIDE: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6}
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "8 bits": ("Q8_0", {"mode": "weight_only"}),
    "4 bits": ("Q4_0", {"weight_bits": 4, "compensate": False, "search_ranges": False}),
    "dynamic": ("Q8_0", {"mode": "dynamic"}),
}


class _Clock:
    """Notes when each token is chosen. transformers takes it for a streamer."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, *_: object) -> None:
        self.times.append(time.perf_counter() * 1e3)

    def end(self) -> None:
        pass

    def per_token(self) -> float:
        return (self.times[-1] - self.times[-1 - _NEW_TOKENS]) / _NEW_TOKENS


def _generate(model: Any, prompt: list[int], count: int) -> _Clock:
    ids, clock = torch.tensor([prompt]), _Clock()
    options = {"eos_token_id": None, "pad_token_id": 0, "do_sample": False, "streamer": clock}
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return clock


def _decode(decoder: llama_cpp.Decoder, prompt: list[int], count: int) -> _Clock:
    clock = _Clock()
    decoder.forget()
    for _ in range(count):
        prompt = [int(decoder.logits_after(prompt).argmax())]
        clock.put()
    return clock


def _ratio_cells(times: Timings) -> tuple[str, ...]:
    """Against the fastest of the peer's settings."""
    best = max(times.rounds.keys() - {"fxq"}, key=partial(times.ratio, "fxq"))
    return times.ms(best), times.ms("fxq"), f"{times.ratio('fxq', best):.2f}x"


def _bandwidth() -> float:
    """In bytes a millisecond, from a product of 1 GB with a vector, in the fastest of some runs."""
    weight, scale, x = (
        torch.ones(1 << 18, 1 << 12, dtype=torch.int8),
        torch.ones(1 << 18),
        torch.ones(1, 1 << 12),
    )
    product = partial(torch.ops.fxq.weight_only_8, x, weight, scale, None, "none")
    return weight.numel() / min(in_turns({"": product}, _ROUNDS).rounds[""])


def _decoder_rows(title: str, model: Any, bandwidth: float) -> Iterator[tuple[str, ...]]:
    prompt = tokens(256)["input_ids"][0].tolist()
    for name, (kind, options) in _FORMATS.items():
        with warnings.catch_warnings(action="ignore", category=fxq.FxqWarning):  # of few tokens
            quantized = fxq.quantize(model, [tokens(32)], **options)
        peer = llama_cpp.quantized(model, kind)
        rivals: dict[str, Callable[..., _Clock]] = {"fxq": partial(_generate, quantized)}
        rivals |= {
            str(flash): partial(_decode, llama_cpp.Decoder(peer, flash)) for flash in (False, True)
        }
        each = Timings({rival: [] for rival in rivals})

        def step(rival: str, each: Timings = each, rivals: Any = rivals) -> None:
            each.rounds[rival].append(rivals[rival](prompt[:16], 1 + _NEW_TOKENS).per_token())

        in_turns(
            {rival: partial(step, rival) for rival in rivals}, _ROUNDS, warm_up=False, pause=_PAUSE
        )
        limit = (
            sum(t.nbytes for t in {t.data_ptr(): t for t in quantized.buffers()}.values())
            / bandwidth
        )
        against = f"{limit:.3g} ms ({statistics.median(each.rounds['fxq']) / limit:.2f}x)"
        yield f"{title}, {name}, each new token", f"llama.cpp {kind}", *_ratio_cells(each), against
        calls = {rival: partial(run, prompt, 1) for rival, run in rivals.items()}
        times = in_turns(calls, 5, warm_up=False, pause=_PAUSE)
        yield f"{title}, {name}, a prompt of 256", f"llama.cpp {kind}", *_ratio_cells(times), ""


def _encoder_row(title: str, model: nn.Module, example: Any, repeats: int) -> tuple[str, ...]:
    rivals: dict[str, Any] = {
        "fxq": fxq.quantize(model, [example], "dynamic"),
        "peer": runtimes.ort_dynamic(model, example),
    }
    if isinstance(model, transformers.BertModel):
        rivals["fused"] = runtimes.ort_fused_bert(model, example)
    args, kwargs = ((), example) if isinstance(example, dict) else ((example,), {})
    calls = {name: partial(run, *args, **kwargs) for name, run in rivals.items()}
    return title, "ONNX Runtime", *_ratio_cells(in_turns(calls, 15, repeats, pause=_PAUSE)), ""


def _encoder_rows() -> Iterator[tuple[str, ...]]:
    def pretrained(name: str) -> Any:
        return transformers.AutoModel.from_pretrained(name, dtype="float32").eval()

    mini = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    yield _encoder_row("MiniLM-L6, 1x16", mini, tokens(16), 150)
    yield _encoder_row("MiniLM-L6, 16x128", mini, tokens(128, 16), 1)
    yield _encoder_row(
        "BERT-base, 1x384", pretrained("google-bert/bert-base-uncased"), tokens(384), 1
    )
    for title, name in (
        ("ViT-S", "vit_small_patch16_224"),
        ("Swin-T", "swin_tiny_patch4_window7_224"),
    ):
        yield _encoder_row(title, timm.create_model(name).eval(), torch.randn(1, 3, 224, 224), 4)
    whisper = pretrained("openai/whisper-tiny").encoder
    yield _encoder_row("Whisper-tiny's encoder", whisper, torch.randn(1, 80, 3000), 1)


def rows() -> Iterator[tuple[str, ...]]:
    bandwidth, name = _bandwidth(), "HuggingFaceTB/SmolLM2-135M-Instruct"
    smol = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    yield from _decoder_rows("SmolLM2-135M", smol, bandwidth)
    config = transformers.LlamaConfig(**_WIDE, num_key_value_heads=8, tie_word_embeddings=True)
    yield from _decoder_rows("Wide Llama", transformers.LlamaForCausalLM(config).eval(), bandwidth)
    yield from _encoder_rows()
