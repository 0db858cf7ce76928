"""Measures how far a model's results are from float's, on calls that are recorded once."""

import contextlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq._torch import Args, Function, Kwargs
from fxq.data.calling import borrowed, outermost_calls, run_batch
from fxq.data.items import on_device
from fxq.data.padding import Padding
from fxq.data.sample import Sample
from fxq.errors import FxqWarning
from fxq.ptq.blocks.workplace import Workplace
from fxq.tracking.batch_copy import leaves_of
from fxq.tracking.calls import Call
from fxq.tracking.function_mode import FunctionMode
from fxq.tracking.randomness import private_draws
from fxq.tracking.snapshot import undone

POOR, RUINED = 0.3, 0.5  # at the first, an ImageNet classifier changes one answer in twelve
_MOST_VALUES = 1 << 22  # of one result
_KEPT_CALLS = (0, 1, 2, 4, 8, 16)  # of a batch that makes many, as `generate` does
_BY_PRODUCTS = ("past_key_values", "cache", "loss")

_RANKINGS = ("topk", "sort", "argsort", "nms")
_MOST_MATCHED, _ROWS_FOR_A_SPREAD = 4096, 4

Outputs = dict[str, Tensor]


class _Rankings(FunctionMode):
    """Notes whether a model orders anything by its values, as a detector does its boxes."""

    has_seen_one = sees_attention = False

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        self.has_seen_one |= getattr(func, "__name__", "") in _RANKINGS
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Recorded:
    path: str  # of the module that was called
    call: Call
    padding: Padding


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "bif"


def _outputs(result: object, recorded: Recorded) -> Outputs:
    """Collects a result's tensors, less padding. A cache or a loss counts only if it is all.

    Each is rows. Those of an image have a third dimension, since they are no logits.
    """
    found = {}
    leaves = {k: torch.tensor(y) if _is_array(y) else y for k, y in leaves_of(result)}
    if numbers := [y for y in leaves.values() if type(y) is float]:
        leaves["numbers"] = torch.tensor(numbers)
    tensors = {
        recorded.path + key: torch.view_as_real(y) if y.is_complex() else y.detach()
        for key, y in leaves.items()
        if isinstance(y, Tensor) and y.layout == torch.strided and y.numel() and not y.is_nested
    }
    floats = {key: y for key, y in tensors.items() if y.is_floating_point()}
    main = {k: y for k, y in floats.items() if not any(word in k for word in _BY_PRODUCTS)}
    for key, y in (main or floats or tensors).items():
        rows = recorded.padding.without(y) if y.dim() > 2 else y
        rows = rows.flatten(0, -2) if rows.dim() > 1 else rows.reshape(-1, 1)
        rows = rows[:: -(-rows.numel() // _MOST_VALUES)].to("cpu", copy=True)
        found[key] = rows.unsqueeze(1) if y.dim() > 3 else rows
    return found


def replay(model: nn.Module, calls: list[Recorded]) -> list[Outputs]:
    results = []
    for recorded in calls:
        module = model.get_submodule(recorded.path)
        # As for float, where it keeps an encoder off the path that zeroes padding.
        watched = any(isinstance(m, nn.TransformerEncoder) for m in module.modules())
        with private_draws(), _Rankings() if watched else contextlib.nullcontext():
            result = recorded.call.fresh().on(module)
        results.append(_outputs(result, recorded))
    return results


def _is_narrow(rows: Tensor) -> bool:
    return rows.dim() == 2 and rows.size(1) <= 2


def _matched(got: Tensor, wanted: Tensor) -> Tensor:
    """The row that is nearest to each of float's."""
    if not (wanted.is_floating_point() and wanted.dim() == 2 and len(wanted) <= _MOST_MATCHED):
        return got
    if not (got.isfinite().all() and wanted.isfinite().all()):
        return got
    return got[torch.cdist(wanted.float(), got.float()).argmin(1)]


def _sums(got: Tensor, wanted: Tensor) -> Tensor:
    """Sums the squares of the error and the result, and of both less the mean of each row."""
    if not wanted.is_floating_point():  # a share of wrong answers stands for an error as large
        return torch.tensor([(got != wanted).double().mean() ** 2, 1] * 2) * wanted.numel()
    is_masked = ~(wanted.abs() < torch.finfo(wanted.dtype).max / 4)
    wanted = wanted.float().masked_fill(is_masked, 0)
    pair = ((got.float() - wanted).masked_fill(is_masked, 0), wanted)
    # Logits may share a large offset, which changes no answer and would hide the error.
    centred = [y - y.mean(1, keepdim=True) for y in pair] if wanted.size(1) > 2 else [*pair]
    if _is_narrow(wanted) and len(wanted) >= _ROWS_FOR_A_SPREAD:  # and so may a regressor's values
        centred[1] = wanted - wanted.mean(0)
    norms = [torch.linalg.vector_norm(y, dtype=torch.float64) for y in (*pair, *centred)]
    is_flat = norms[3] < 1e-5 * norms[1]  # and so nothing but float32's noise is left
    return torch.stack(norms[:2] * 2 if is_flat else norms).square().nan_to_num(math.inf, math.inf)


def error_between(got: Iterable[Outputs], wanted: Iterable[Outputs], any_order: bool) -> float:
    """The RMS of the error over that of float's result, in the worst output. NaN if none compares.

    Outputs of another size, as a detector's may be, are left out.
    """
    sums: dict[str, Any] = defaultdict(int)
    narrow = defaultdict[tuple[str, int], list[tuple[Tensor, Tensor]]](list)
    for ours, theirs in zip(got, wanted, strict=False):
        for key in (key for key in theirs if key in ours and ours[key].shape == theirs[key].shape):
            rows = _matched(ours[key], theirs[key]) if any_order else ours[key]
            if _is_narrow(rows):  # its spread is over all the calls
                narrow[key, rows.size(1)].append((rows, theirs[key]))
            else:
                sums[key] = sums[key] + _sums(rows, theirs[key])
    for (key, _), parts in narrow.items():
        sums[key] = sums[key] + _sums(*map(torch.cat, zip(*parts, strict=True)))
    pairs = (pair for total in sums.values() for pair in total.view(2, 2).tolist())
    return max((math.sqrt(noise / signal) for noise, signal in pairs if signal), default=math.nan)


class Probe:
    """The float model runs where it is. Its calls and results are kept on the CPU."""

    def __init__(self, model: nn.Module, sample: Sample, is_unseen: bool, place: Workplace) -> None:
        self.place = place
        self.is_unseen = is_unseen  # by the ranges and the techniques
        self.is_random = False
        self.calls: list[Recorded] = []
        self.wanted: list[Outputs] = []
        self._rankings = _Rankings()

        def record(path: str, call: Call, proceed: Callable[[], Any]) -> object:
            if next(turns) not in _KEPT_CALLS:
                return proceed()
            padding = Padding.of(model.get_submodule(path), call)
            recorded = on_device(Recorded(path, call, padding), "cpu")
            with private_draws() as draws, self._rankings:
                result = proceed()
            self.is_random |= bool(draws.by_torch or draws.by_python)
            self.calls.append(recorded)
            self.wanted.append(_outputs(result, recorded))
            return result

        with place.running(model), borrowed(model) as snapshot, outermost_calls(model, record):
            for name, batch in sample.named():
                turns = itertools.count()
                run_batch(model, place.fetched(batch), sample.forward, name)
            changed = set(snapshot.changed())
        self._stateful = {path for path, module in model.named_modules() if module in changed}

    @contextlib.contextmanager
    def replaying(self, *models: nn.Module) -> Iterator[None]:
        """Afterwards the models' states and the random generators are as they were."""
        modules = (m for model in models for p, m in model.named_modules() if p in self._stateful)
        with undone(modules), warnings.catch_warnings(action="ignore", category=FxqWarning):
            yield

    def error_of(self, model: nn.Module) -> float:
        with self.place.running(model), self.replaying(model):
            results = (replay(model, [self.place.fetched(call)])[0] for call in self.calls)
            return self.error_in(results)

    def error_in(self, results: Iterable[Outputs]) -> float:
        """Returns the error in the results of the first calls, or of all."""
        return error_between(results, self.wanted, self._rankings.has_seen_one)
