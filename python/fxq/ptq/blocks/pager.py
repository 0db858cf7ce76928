"""Keeps a job's memory to what one block needs, for a model whose weights are mapped from files."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fxq._torch import CALL, Function, buffers_of, parameters_of
from fxq.ops.native import release_freed_memory
from fxq.ops.paging import Folder, on_disk, release
from fxq.tracking.watching import intercepted, patched

_SECONDS_BETWEEN_TRIMS = 0.25


@dataclass
class Pager:
    is_on: bool = False
    folder: Folder = None  # for what has no room in memory
    _keeps_pages: bool = False
    _next_trim: float = 0

    def keep(self, tensors: list[Tensor]) -> list[Tensor]:
        """Tensors to hold on to, which stay on disk if the model does."""
        return self.spill(tensors) if self.is_on else tensors

    def spill(self, tensors: list[Tensor]) -> list[Tensor]:
        self._trim()
        return on_disk(tensors, self.folder)

    def _trim(self) -> None:
        """What a layer keeps is small, but pins down the heap that its temporaries have left."""
        if time.monotonic() > self._next_trim:
            release_freed_memory()
            self._next_trim = time.monotonic() + _SECONDS_BETWEEN_TRIMS

    def _then_release(
        self, original: Function, module: nn.Module, /, *args: object, **kwargs: object
    ) -> object:
        try:
            return original(module, *args, **kwargs)
        finally:
            if not self._keeps_pages:
                self._give_back(module.modules())

    def _give_back(self, modules: Iterable[nn.Module]) -> None:
        tables = (table for m in modules for table in (parameters_of(m), buffers_of(m)))
        release(tensor for table in tables for tensor in table.values())
        self._trim()

    @contextlib.contextmanager
    def keeping_pages(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """For modules that are about to run many times, while no others do."""
        with patched(self, "_keeps_pages", True):
            yield
        if self.is_on:
            self._give_back(modules)

    def paging(self) -> contextlib.AbstractContextManager[None]:
        """While it lasts, each module gives back the memory of its weights as it returns."""
        if not self.is_on:
            return contextlib.nullcontext()
        return intercepted(nn.Module, CALL, self._then_release)
