"""Names what the extension holds beside `torch.ops.fxq.*`, and selects among its code paths."""

import contextlib
import os
from collections.abc import Iterator

import torch

from fxq import _C
from fxq._torch import storage_of, without_torch_function
from fxq.errors import check_choice

BINDING_FILE = _C.__file__
LARGE_LAYER = _C.LARGE_LAYER  # from this many weights on, every engine leaves a linear to `native`
active_instruction_set = _C.instruction_set
release_freed_memory = _C.release_freed_memory
Mapping = _C.Mapping
TensorWatch = _C.TensorWatch
Program = _C.Program
Recording = _C.Recording
Binding = _C.Binding
is_plain_tensor = _C.is_plain_tensor
training_step = _C.training_step


class Contents:
    """Notes what some containers hold. `is_unchanged()` tells if it is the same objects."""

    def __init__(self, containers: list[object]) -> None:
        self.containers, self._held = containers, list[object]()
        self.snapshot = _C.Snapshot(containers, self._held)
        self.is_unchanged = self.snapshot.matches


class Gate:
    """`admits(args, kwargs)` if none of these has changed, nothing traces, and all is plain."""

    def __init__(self, contents: list[Contents], tensors: TensorWatch, is_converted: bool) -> None:
        self._held = contents, tensors
        self.admits = _C.Gate([each.snapshot for each in contents], tensors, is_converted).admits


def engines() -> list[str]:
    """The int8 engines that can run on this machine, the default first. All give the same bits."""
    return _C.engines()


def kernels_of(engine: str) -> str:
    """Whose kernels run this engine's dense layers on this machine. fxq's own are "native"."""
    return "native" if _C.uses_own_kernels(engine) else engine


def instruction_sets() -> list[str]:
    """The instruction sets that fxq's own kernels can use on this machine, best first."""
    return _C.instruction_sets()


def forget_packed(weight: torch.Tensor) -> None:
    """Drops the engines' packed copies of a weight."""
    # This runs from finalizers, which may fire in the middle of a trace.
    with without_torch_function():
        _C.forget_packed(storage_of(weight))


def _force(name: str) -> None:
    check_choice("instruction set on this machine", name, instruction_sets())
    _C.force_instruction_set(name)


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Runs fxq's own kernels on this instruction set, in all threads."""
    before = _C.instruction_set()
    _force(name)
    try:
        yield
    finally:
        _force(before)


if os.environ.get("FXQ_INSTRUCTION_SET"):
    _force(os.environ["FXQ_INSTRUCTION_SET"])
