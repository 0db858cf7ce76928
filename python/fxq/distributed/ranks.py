"""The collectives of calibration. All ranks make the same calls, and all raise if one fails."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxq.errors import CalibrationError

Result = TypeVar("Result")
_device = ContextVar[torch.device | None]("device", default=None)


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def accelerator_of(model: nn.Module) -> torch.device | None:
    """The accelerator that a model is on, if any."""
    return next((p.device for p in model.parameters() if not (p.is_cpu or p.is_meta)), None)


@contextlib.contextmanager
def talking_on(device: torch.device | None) -> Iterator[None]:
    """Names this rank's device, through which a backend such as NCCL has to send everything."""
    token = _device.set(_device.get() or device)
    try:
        yield
    finally:
        _device.reset(token)


@contextlib.contextmanager
def _own_gpu() -> Iterator[None]:
    """Object collectives use the current one, which is the first on every rank unless it is set."""
    device = _device.get()
    with torch.cuda.device(device if device is not None and device.type == "cuda" else -1):
        yield


def from_all_ranks(value: object, failure: Exception | None) -> list[Any]:
    """Gathers each rank's value, whose tensors must be on the CPU."""
    pairs: list[Any] = [None] * dist.get_world_size()
    described = f"{type(failure).__name__}: {failure}" if failure else None
    with _own_gpu():
        dist.all_gather_object(pairs, (value, described))
    if failure:
        raise failure
    for rank, (_, described) in enumerate(pairs):
        if described:
            raise CalibrationError(f"Calibration failed on rank {rank}, with {described}")
    return [value for value, _ in pairs]


class Ranks:
    """All the processes, or this one alone."""

    def __init__(self, are_all: bool) -> None:
        self.own, self.count = (dist.get_rank(), dist.get_world_size()) if are_all else (0, 1)

    def gathered(self, value: Result) -> list[Result]:
        return from_all_ranks(value, None) if self.count > 1 else [value]

    def each(self, work: Callable[[], Result]) -> Result:
        """Returns this rank's result."""
        if self.count == 1:
            return work()
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        from_all_ranks(None, failure)
        return cast(Result, result)

    def of_first(self, work: Callable[[], Result]) -> Result:
        """Only the first rank works, and all get its result."""
        return cast(Result, self.gathered(self.each(lambda: None if self.own else work()))[0])

    def add_up(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
        with _own_gpu():
            sent = tensor if tensor.device.type in kinds else tensor.to(kinds[0])
            dist.all_reduce(sent)
        tensor.copy_(sent)
