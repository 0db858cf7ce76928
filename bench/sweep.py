"""Quantizes a hundred unmodified architectures with the defaults, and says which pass.

python -m bench.sweep [--mode MODE] [NAME ...]
"""

import argparse
import traceback
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

import fxq
from bench.architectures import Architecture, architectures

LEAST_DB, LEAST_INT8 = 10.0, 0.9


def _run(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, dict):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple) else model(batch)


def _lifelike(architecture: Architecture) -> nn.Module:
    """A model in which every branch counts, and whose norms fit its data."""
    model = architecture.build().eval()
    for name, parameter in model.named_parameters():
        if not name.endswith("bias") and parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.02) if parameter.dim() > 1 else parameter.fill_(0.2)
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1.0
        # Centred on their kinks, deep random networks are chaotic, as trained ones are not.
        if norm.affine:
            norm.bias.copy_(1.5 * norm.weight)
    if norms:
        _run(model, architecture.inputs(16, architecture.sizes[0]))
    return model.eval()


def _sqnr(got: Tensor, want: Tensor) -> float:
    """Of what differs between samples, which a constant output would not have."""
    signal = want - want.mean(0) if want.dim() > 1 and len(want) > 1 else want
    return float(20 * (signal.norm() / (got - want).norm()).log10())


def _worst_sqnr(got: Any, want: Any) -> float | None:
    """None for a detector, whose boxes cannot be paired."""
    (got_leaves, got_form), (want_leaves, want_form) = tree_flatten(got), tree_flatten(want)
    if got_form != want_form:
        raise ValueError("the result has another structure")
    if isinstance(want, list) and isinstance(want[0], dict):
        return None
    pairs = zip(got_leaves, want_leaves, strict=True)
    return min(_sqnr(a, b) for a, b in pairs if isinstance(b, Tensor) and b.is_floating_point())


def _trial(architecture: Architecture, mode: str) -> tuple[bool, str]:
    torch.manual_seed(0)
    model, (size, other_size) = _lifelike(architecture), architecture.sizes
    try:
        want = _run(model, test := architecture.inputs(3, other_size))
    except (AssertionError, RuntimeError, ValueError):  # it takes one size only
        want = _run(model, test := architecture.inputs(3, size))
    quantized: Any = fxq.quantize(model, (architecture.inputs(4, size) for _ in range(6)), mode)
    db, share = _worst_sqnr(_run(quantized, test), want), fxq.summary(quantized).int8_mac_fraction
    if isinstance(model, transformers.GenerationMixin):
        prompt = {k: v for k, v in test.items() if not k.startswith("decoder")}
        quantized.generate(**prompt, min_new_tokens=3, max_new_tokens=3)
    figures = f"{share:.0%} of MACs in int8" + ("" if db is None else f", {db:.0f} dB")
    return share >= LEAST_INT8 and (db is None or db >= LEAST_DB), figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these architectures or libraries")
    parser.add_argument("--mode", default="static")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    tried, passed = Counter[str](), Counter[str]()
    for architecture in architectures():
        library, name = architecture.library, architecture.name
        if options.names and not {library, name} & set(options.names):
            continue
        try:
            with torch.no_grad():
                passes, report = _trial(architecture, options.mode)
        except Exception as error:
            if name in options.names:
                traceback.print_exc()
            passes, report = False, f"{type(error).__name__}: {error!s:.150}".replace("\n", " ")
        tried[library] += 1
        passed[library] += passes
        print(f"{'pass' if passes else 'FAIL'} {library:12} {name:34} {report}", flush=True)
    parts = ", ".join(f"{library} {passed[library]}/{count}" for library, count in tried.items())
    print(f"{passed.total()}/{tried.total()} pass: {parts}")


if __name__ == "__main__":
    main()
