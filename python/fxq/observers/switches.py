"""The state that turns observing and rounding on and off during training.

A switch is a buffer, so that it is saved with the model, and so that kernels can read it on the
device. It is a float because tools that average a model's buffers fail on bool, and truncate ints.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from fxq._torch import Function, StateDict, buffers_of, children_of
from fxq.observers.base import RangeObserver
from fxq.observers.min_max import STOCK, is_stock_min_max
from fxq.observers.recomputing import is_recomputing
from fxq.observers.steps import StepRange
from fxq.ops.buffers import FixedDtypeModule
from fxq.ops.native import training_step


def switch(on: bool = True) -> Tensor:
    return nn.Buffer(torch.full((1,), float(on), dtype=torch.float32))


class FirstRanges:
    """The ranges of a forward in eval mode. They count once a backward shows it to be training."""

    def __init__(self) -> None:
        self.waiting: dict[
            nn.Module, nn.Module
        ] = {}  # each observer, and a copy that saw the batch

    def start_on_backward_of(self, x: Tensor) -> None:
        if self.waiting and x.requires_grad:
            x.register_hook(self._start)

    def _start(self, _: object) -> None:
        waiting, self.waiting = self.waiting, {}
        for observer, trial in waiting.items():
            if not observer.has_data():  # type: ignore[operator]
                observer.load_state_dict(trial.state_dict())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FirstRanges, ()


def start_ranges_together(model: nn.Module) -> None:
    """A frozen part of a model sees no backward of its own."""
    shared = FirstRanges()
    for module in model.modules():
        if isinstance(module, Switched):
            module.first_ranges = shared


class Switched(FixedDtypeModule):
    """Has all four switches, as torch.ao's functions expect. Each subclass obeys its own."""

    first_ranges: FirstRanges | None = None
    OPTIONAL = tuple[str, ...]()  # the buffers that it has only if it began from calibration

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps its values through `to_empty`, since a float checkpoint will not bring any."""

        def keeping_values(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result is tensor or tensor.is_meta else result.copy_(tensor)

        return super()._apply(keeping_values, recurse)

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        for name in self.OPTIONAL if f"{prefix}fake_quant_enabled" in state else ():
            own, saved = buffers_of(self).get(name), state.get(prefix + name)
            if saved is None:
                buffers_of(self).pop(name, None)
            elif own is None:
                buffers_of(self)[name] = buffers_of(self)["fake_quant_enabled"].new_empty(
                    saved.shape
                )
        super()._load_from_state_dict(state, prefix, *args)

    def quickest_forward(self) -> Function:
        """What the executor calls, which no tracer ever sees."""
        return self.forward

    def enable_fake_quant(self, enabled: bool = True) -> None:
        pass

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def enable_observer(self, enabled: bool = True) -> None:
        pass

    def disable_observer(self) -> None:
        self.enable_observer(False)


class Rounding(Switched):
    def __init__(self) -> None:
        super().__init__()
        self.fake_quant_enabled = switch()

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.fake_quant_enabled.fill_(enabled)


class Observing(Switched):
    """Holds an observer that sees training and calibration data, but not validation data.

    By itself it returns its input, for a range that is recorded but never rounded to.
    """

    calibrating = False
    _has_native_step = True  # which no subclass inherits
    _has_range = False  # once known, so that asking waits for no device

    def __init__(self, observer: nn.Module) -> None:
        super().__init__()
        self.activation_post_process: Any = observer
        self.observer_enabled, self._was_enabled = switch(), True
        if is_stock_min_max(observer):
            observer.keep_finite()

    def expect_several_calls(self) -> bool:
        """Makes a step's calls count as one batch. False if its observer cannot tell anyway."""
        observer = self.activation_post_process
        is_averaged = is_stock_min_max(observer) and observer.averaging_constant is not None
        if is_averaged := is_averaged and observer.min_val.numel() > 0:
            self.step_range = StepRange(observer.min_val)
        return is_averaged

    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled.fill_(enabled)
        self._was_enabled = bool(enabled)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._has_range = False
        self._was_enabled = self.observer_enabled.is_meta or bool(self.observer_enabled)

    def _is_enabled(self) -> bool:
        """Whether observing is on, without waiting for a device."""
        is_readable = self.observer_enabled.is_cpu and not torch.compiler.is_compiling()
        return bool(self.observer_enabled) if is_readable else self._was_enabled

    def _is_in_step(self) -> bool:
        return "step_range" in children_of(self) and self.step_range.is_open

    def _is_training_step(self) -> bool:
        return self.training and not is_recomputing()

    def _offer_first_range(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> None:
        """Lets a model start its ranges when it trains in eval mode, as with fixed norms."""
        if self.training or self.calibrating or self._has_range or not torch.is_grad_enabled():
            return
        observer, first = self.activation_post_process, self.first_ranges
        if (
            torch.compiler.is_compiling()
            or first is None
            or not isinstance(observer, RangeObserver)
        ):
            return
        self._has_range = observer.has_data()
        if not self._has_range and x.numel() and self._is_enabled() and not is_recomputing():
            first.waiting[observer] = trial = copy.deepcopy(observer)
            trial(activation(x.detach()))
            first.start_on_backward_of(x)

    def _observe(self, x: Tensor) -> None:
        observer = self.activation_post_process
        if not (self.calibrating or self._is_training_step()):
            return
        if not is_stock_min_max(observer):
            if self.calibrating or self._is_enabled():
                observer(x.detach())
            return
        observer.get_ready_for(x)
        if x.numel() and self.calibrating:
            # A moving average would know little but the first batch.
            observer.take_in(x, observer.axis, None)
        elif x.numel() and self._is_in_step():
            self.step_range.take_in(observer, x, self.observer_enabled)
        elif x.numel():
            observer.take_in(x, observer.axis, observer.averaging_constant, self.observer_enabled)

    def quickest_forward(self) -> Function:
        is_native = vars(type(self)).get("_has_native_step") and "forward" not in vars(self)
        return partial(training_step, STOCK, self) if is_native else self.forward

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor):
            self.follow(x)
            self._offer_first_range(x, Tensor.detach)
        self._observe(x)
        return x
