"""Calibration, and the accuracy techniques one by one. Each changes the prepared model."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fxq._torch import without_autocast
from fxq.api.common import check_prepared, ordinary_tensors
from fxq.capture.architecture import architecture_of
from fxq.data.batches import Batches
from fxq.data.calling import Forward
from fxq.data.sample import Data
from fxq.data.variety import Variety
from fxq.distributed.calibration import merging_ranks
from fxq.distributed.ranks import accelerator_of, has_other_ranks, talking_on
from fxq.errors import ConfigError
from fxq.observers.base import ObserverBase
from fxq.observers.switches import Switched
from fxq.passes.convert.calibrated import observers_of
from fxq.passes.prepare.observe import has_data, modules_of
from fxq.ptq.calibration import observe
from fxq.ptq.choices import CHOICES
from fxq.ptq.techniques.driver import apply
from fxq.ptq.techniques.tasks import Techniques
from fxq.runtime.deferred import Deferred
from fxq.runtime.graph_module import graphs_in


def calibrate(
    prepared: nn.Module,
    batches: Iterable[object],
    *,
    forward: Forward | None = None,
    tokenizer: object = None,
    merge_ranks: bool = True,
) -> None:
    """Runs `batches` through a prepared model, so that its observers learn their ranges.

    A batch is a tensor, a tuple of arguments, a mapping of keyword arguments or an `(inputs,
    labels)` pair, with or without a batch dimension, and of tensors, arrays or lists. With a
    `tokenizer` it is text. `forward(model, batch)` covers the rest. A model that is prepared for
    training runs in eval mode and without rounding while this lasts.

    Under `torch.distributed` every rank must call this, with its own shard, and all end with the
    ranges of all the data. With `merge_ranks=False`, a rank calibrates alone.
    """
    if not isinstance(prepared, Deferred):
        check_prepared("calibrate", prepared)
    is_shard = merge_ranks and has_other_ranks()
    with merging_ranks(prepared) if is_shard else contextlib.nullcontext(), without_autocast():
        data = Batches(batches, prepared, forward, tokenizer, may_be_empty=is_shard)
        observers = [o for _, graph in graphs_in(prepared) for _, o in observers_of(graph)]
        is_all = bool(observers) and not (is_shard or any(map(has_data, observers)))
        observe(prepared, variety := Variety(data), data)
        if is_all:
            variety.check()


@ordinary_tensors()
def _apply_one(
    name: str, prepared: nn.Module, batches: Iterable[object], forward: Forward | None, merge: bool
) -> None:
    check_prepared(name, prepared)
    if architecture_of(prepared)["trainable"]:
        raise ConfigError(
            f"{name} takes the result of prepare_fx. Training rounds its own weights."
        )
    is_shard = merge and has_other_ranks()
    data = Data(Batches(batches, prepared, forward, may_be_empty=is_shard), is_shard)
    with talking_on(accelerator_of(prepared)):
        apply(Techniques(**{name: True}), prepared, data)


def equalize(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    merge_ranks: bool = True,
) -> None:
    """Evens out the channels between one int8 layer and the next. Call it before `calibrate`."""
    _apply_one("equalize", prepared, batches, forward, merge_ranks)


def smooth(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    merge_ranks: bool = True,
) -> None:
    """Moves the outliers of linear layers' inputs into the weights. Call it before `calibrate`."""
    _apply_one("smooth", prepared, batches, forward, merge_ranks)


def search_ranges(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    merge_ranks: bool = True,
) -> None:
    """Gives weights the ranges with the least error, within the pair limit. It may clip a few."""
    _apply_one("search_ranges", prepared, batches, forward, merge_ranks)


def compensate(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    merge_ranks: bool = True,
) -> None:
    """Rounds each layer's weights so that their errors cancel on inputs like these (GPTQ)."""
    _apply_one("compensate", prepared, batches, forward, merge_ranks)


def correct_bias(
    prepared: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    merge_ranks: bool = True,
) -> None:
    """Has each bias make up for the mean error of its rounded weights."""
    _apply_one("correct_bias", prepared, batches, forward, merge_ranks)


def _observer_keys(verb: str, prepared: nn.Module) -> dict[str, Tensor]:
    check_prepared(verb, prepared)
    kinds = (ObserverBase, Switched)
    found = {m for _, graph in graphs_in(prepared) for _, m in modules_of(graph)}
    paths = (p for p, m in prepared.named_modules() if m in found or isinstance(m, kinds))
    starts = (*(f"{path}." for path in paths), CHOICES)
    return {key: value for key, value in prepared.state_dict().items() if key.startswith(starts)}


def get_observer_state_dict(prepared: nn.Module) -> dict[str, Tensor]:
    """Returns what calibration has learned: the part of the `state_dict` that is no weight."""
    return _observer_keys("get_observer_state_dict", prepared)


def load_observer_state_dict(prepared: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Loads the result of `get_observer_state_dict` into a model that was prepared alike."""
    own = _observer_keys("load_observer_state_dict", prepared)
    weights = {key: value for key, value in prepared.state_dict().items() if key not in own}
    prepared.load_state_dict({**weights, **state})
