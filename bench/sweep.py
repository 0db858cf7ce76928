"""Quantizes a hundred unmodified architectures with the defaults, and says which pass.

python -m bench.sweep [NAME ...]
"""

import argparse
import copy
import tempfile
import traceback
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

import fxq
from bench.support.architectures import Architecture, architectures

LEAST_INT8, TRACED_DB = 0.9, 50
# Some random networks amplify any rounding, so theirs is judged against plain rounding.
GOOD_DB, ALLOWANCE_DB = 15, 10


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


def _to_8_bits(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    step = ((high - low) / 255).clamp(min=1e-30)
    return (x / step).round() * step


def _plainly_rounded(model: nn.Module) -> nn.Module:
    """Conv and linear with their weights, inputs and outputs rounded to 8 bits, unclipped."""

    def rounded(x: Tensor) -> Tensor:
        return _to_8_bits(x, *torch.aminmax(x))

    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            reach = layer.weight.abs().amax(list(range(1, layer.weight.dim())), keepdim=True)
            layer.weight.copy_(_to_8_bits(layer.weight, -reach, reach))
            layer.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
            layer.register_forward_hook(lambda _, args, y: rounded(y))
    return model


def _check_file(architecture: Architecture, quantized: nn.Module, batch: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fxq.save(quantized, path := f"{folder}/model.safetensors")
        loaded = fxq.load(path, architecture.build())
    got, want = (
        [leaf for leaf in tree_leaves(_run(model, batch)) if isinstance(leaf, Tensor)]
        for model in (loaded, quantized)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def _trial(architecture: Architecture) -> tuple[bool, str]:
    torch.manual_seed(0)
    model, (size, large) = _lifelike(architecture), architecture.sizes
    # Some change a setting for good once they have seen a small input, as Swin does its windows.
    _run(model, example := architecture.inputs(4, size))
    try:
        want = _run(model, test := architecture.inputs(3, (size + large) // 2))
    except (AssertionError, RuntimeError, ValueError):  # it takes one size only
        want, large = _run(model, test := architecture.inputs(3, size)), size
    call = ((), example) if isinstance(example, dict) else (example, None)
    prepared = fxq.prepare_fx(
        model, fxq.get_default_qconfig_mapping(), call[0], example_kwargs=call[1]
    )
    traced = _worst_sqnr(_run(copy.deepcopy(prepared), test), want)
    batches = [example, *(architecture.inputs(4, n) for n in (large, size) * 3 + (large,))]
    quantized: Any = fxq.quantize(model, batches)
    db, share = _worst_sqnr(_run(quantized, test), want), fxq.summary(quantized).int8_mac_fraction
    if isinstance(model, transformers.GenerationMixin):
        prompt = {k: v for k, v in test.items() if not k.startswith("decoder")}
        quantized.generate(**prompt, min_new_tokens=3, max_new_tokens=3)
    _check_file(architecture, quantized, test)
    passes, figures = share >= LEAST_INT8, f"{share:.0%} of MACs in int8"
    if db is None or traced is None:
        return passes, figures
    plain = _worst_sqnr(_run(_plainly_rounded(model), test), want) or 0
    passes &= traced >= TRACED_DB and db >= min(GOOD_DB, plain - ALLOWANCE_DB)
    return passes, f"{figures}, {db:.0f} dB (plain rounding {plain:.0f}, traced {traced:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these architectures or libraries")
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
                passes, report = _trial(architecture)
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
