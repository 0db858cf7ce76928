"""Runs a model on one batch, and sees which calls that makes of it."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from fxq._torch import CALL, Function, enter_as_no_grad
from fxq.capture.copying import kept_on
from fxq.data.binding import batch_call
from fxq.errors import CalibrationError
from fxq.tracking.batch_copy import copy_of, leaves_of
from fxq.tracking.calls import Call, Example, Run, signature_of
from fxq.tracking.snapshot import Snapshot, undone
from fxq.tracking.watching import intercepted

Forward = Callable[[Any, Any], object]
_SECONDS_IN_A_LOG = 5
_Item = TypeVar("_Item")
BATCH_FORMS = (
    "A batch is a tensor, a tuple of arguments or a dict of keyword arguments. Strings need "
    "tokenizer=. For others, pass forward=lambda model, batch: ..."
)


def _enter_inference_mode(original: Function, context: torch.inference_mode) -> None:
    (enter_as_no_grad if context.mode else original)(context)


def called_with(forward: Forward | None) -> Forward:
    """Wraps `forward`, with `no_grad` in place of any `inference_mode`, which hides ops."""

    def run(model: nn.Module, batch: object) -> object:
        if forward is None:
            return batch_call(signature_of(model), batch).on(model)
        with intercepted(torch.inference_mode, "__enter__", _enter_inference_mode):
            return forward(model, batch)

    return run


def run_batch(model: nn.Module, batch: object, forward: Forward | None, name: str) -> Any:
    """Runs the model on a copy of the batch, since a forward may change its arguments."""
    try:
        return called_with(forward)(model, copy_of(batch))
    except Exception as error:
        error.add_note(f"This was {name}. {BATCH_FORMS}")
        raise


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[Snapshot]:
    """Puts a model in eval mode for runs that leave it as it was."""
    with undone(model.modules()) as snapshot, torch.no_grad():
        dropouts = kept_on(model)
        for module in model.modules():
            module.training = module in dropouts
        yield snapshot


def around_outermost(
    counts: Callable[[nn.Module], bool], around: Callable[[nn.Module, Call, Function], object]
) -> contextlib.AbstractContextManager[None]:
    """Sends each call of such a module, unless inside another, to `around(module, call, run)`."""
    is_inside = False

    def call(original: Function, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        nonlocal is_inside
        if is_inside or not counts(module):
            return original(module, *args, **kwargs)
        is_inside = True
        try:
            return around(module, Call(args, kwargs), partial(original, module))
        finally:
            is_inside = False

    return intercepted(nn.Module, CALL, call)


def outermost_calls(
    model: nn.Module, around: Callable[[str, Call, Callable[[], object]], object]
) -> contextlib.AbstractContextManager[None]:
    """Sends each call that enters the model's modules to `around(path, call, proceed)`."""
    paths = {module: path for path, module in model.named_modules()}
    return around_outermost(
        paths.__contains__,
        lambda module, call, run: around(
            paths[module], call, partial(run, *call.args, **call.kwargs)
        ),
    )


class _Called(BaseException):
    def __init__(self, path: str, call: Call) -> None:
        self.path, self.call = path, call


def first_call(model: nn.Module, batch: object, forward: Forward | None) -> tuple[nn.Module, Call]:
    """The first module that this batch reaches, and its arguments. The module does not run."""
    if forward is None:
        return model, batch_call(signature_of(model), batch)

    def stop(path: str, call: Call, _: object) -> None:
        raise _Called(path, call)

    try:
        with torch.no_grad(), outermost_calls(model, stop):
            called_with(forward)(model, copy_of(batch))
    except _Called as called:
        return model.get_submodule(called.path), called.call
    raise CalibrationError("forward(model, batch) must call the model, as in model(batch['x']).")


def _is_in_method_of(model: nn.Module) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    methods = (frame for frame in frames if frame.f_code.co_varnames[:1] == ("self",))
    return any(
        frame.f_locals.get("self") is model and not frame.f_code.co_name.endswith("call_impl")
        for frame in methods
    )


def example_of(model: nn.Module, batch: object, forward: Forward | None) -> Example:
    """One call if that stands for all that `forward` does, since the model can then be a graph."""
    call = first_call(model, batch, forward)[1]
    if forward is None:
        return call
    kinds: set[str | None] = set()

    def note(path: str, call: Call, proceed: Callable[[], object]) -> object:
        leaves = ((key, Tensor if isinstance(v, Tensor) else v) for key, v in leaves_of(call))
        kinds.add(None if path or _is_in_method_of(model) else repr(list(leaves)))
        return proceed()

    # Capture runs it again, and says what is wrong with it.
    with contextlib.suppress(Exception), borrowed(model), outermost_calls(model, note):
        called_with(forward)(model, copy_of(batch))
    return call if len(kinds) == 1 and None not in kinds else Run(called_with(forward), batch)


def progress(
    items: Iterable[_Item], title: str, unit: str, count: int | None = None, always: bool = False
) -> "tqdm[_Item]":
    # disable=None shows the bar only on a terminal or in a notebook.
    if always and not sys.stderr.isatty():
        return tqdm(items, title, count, unit=unit, mininterval=_SECONDS_IN_A_LOG, smoothing=0)
    return tqdm(items, title, count, leave=False, unit=unit, disable=None)
