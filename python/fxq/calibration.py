"""Feeds batches to a model."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fxq.capture.batch_copy import copy_of
from fxq.capture.calls import Call, batch_call, signature_of
from fxq.errors import CalibrationError, warn

Item = TypeVar("Item")
Forward = Callable[[Any, Any], Any]
BATCH_FORMS = (
    "A batch is a tensor, a tuple of arguments or a dict of keyword arguments. For others, pass "
    "forward=lambda model, batch: ..."
)


class Batches:
    """Batches whose first few can be looked at without being used up."""

    def __init__(self, batches: Iterable[Any], may_be_empty: bool = False) -> None:
        if isinstance(batches, Tensor | Mapping) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise CalibrationError(
                f"batches must be an iterable of batches, such as a DataLoader, not a "
                f"{type(batches).__name__}. For a single batch, pass [batch]."
            )
        self.count = _count(batches)
        self._rest = iter(batches)
        self._head = list(itertools.islice(self._rest, 1))
        if not self._head and not may_be_empty:
            raise CalibrationError("batches is empty. Calibration needs at least one.")

    @property
    def first(self) -> Any:
        return self._head[0]

    def looking_ahead(self) -> Iterator[Any]:
        """What this reads is kept. It is copied, since a loader may reuse its tensors."""
        self._head = list(map(copy_of, self._head))
        yield from list(self._head)
        for batch in self._rest:
            self._head.append(copy_of(batch))
            yield self._head[-1]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._head, self._rest)


def _count(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


class _Called(BaseException):
    def __init__(self, call: Call) -> None:
        self.call = call


def first_call(model: nn.Module, batch: Any, forward: Forward | None) -> Call:
    """The arguments that the model gets for this batch. The model does not run."""
    if forward is None:
        return batch_call(signature_of(model), batch)

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(Call(args, kwargs))

    with model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True), torch.no_grad():
        try:
            forward(model, copy_of(batch))
        except _Called as called:
            return called.call
    raise CalibrationError("forward(model, batch) must call the model, as in model(batch['x']).")


@contextlib.contextmanager
def _watching_unplanned(model: nn.Module) -> Iterator[None]:
    """Warns of the layers that calibration runs, and that the example did not."""
    whole = getattr(model, "_fxq_model_plan", None)
    paths = {module: path for path, module in model.named_modules()}
    missed = set(whole.uncalled()) if whole else set()
    ran: dict[str, None] = {}
    with contextlib.ExitStack() as hooks:
        for module in (module for module, path in paths.items() if path in missed):
            hooks.enter_context(
                module.register_forward_pre_hook(partial(_note, ran, paths[module]))
            )
        yield
    if ran:
        warn(
            f"Calibration ran {', '.join(map(repr, ran))}, which the example did not. They stay in "
            "float. To quantize them, use an example that runs them too."
        )


def _note(ran: dict[str, None], path: str, *_: Any) -> None:
    ran[path] = None


def progress(
    items: Iterable[Item], title: str, unit: str, count: int | None = None
) -> "tqdm[Item]":
    # disable=None shows the bar only on a terminal or in a notebook.
    return tqdm(items, title, count, leave=False, unit=unit, disable=None)


def run_batch(model: nn.Module, batch: Any, forward: Forward | None, name: str) -> Any:
    try:
        return (
            forward(model, batch) if forward else batch_call(signature_of(model), batch).on(model)
        )
    except Exception as error:
        error.add_note(f"This was {name}. {BATCH_FORMS}")
        raise


def run_batches(model: nn.Module, batches: Batches, forward: Forward | None) -> None:
    bar = progress(batches, "Calibrating", "batch", batches.count)
    with torch.no_grad(), bar, _watching_unplanned(model):
        for number, batch in enumerate(bar):
            run_batch(model, batch, forward, f"calibration batch {number}")
