"""Takes a sample through a model's blocks, one stage after another.

Stage `i` is block `i` with the code that leads up to it, and the last stage is what follows the
last block. Each runs the model's own forward from its start. Earlier blocks return what they gave
before, without running, and the run ends with the stage. So masks, positions and caches are always
the model's own, and only the results that are still to be read are kept.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Function, parameters_of
from fxq.data.calling import Forward, run_batch
from fxq.data.items import tensors_in
from fxq.ops.paging import is_mapped, release, spilled
from fxq.ptq.blocks.workplace import Workplace, around_blocks, outside_of
from fxq.tracking.batch_copy import copy_of, leaves_of
from fxq.tracking.snapshot import Snapshot

_MOST_IN_MEMORY = 1 << 28  # bytes of results. An accelerator keeps a third of what it has free.

Named = tuple[str, Any]  # a batch, and what errors call it


class Enough(BaseException):
    """Ends a batch early."""


@dataclass
class Chain:
    """Blocks in the order of their calls. With none, the whole model is one stage."""

    blocks: list[nn.Module] = field(default_factory=list)
    last_readers: list[float] = field(default_factory=list)  # the last stage that needs each result


def _blank(device: torch.device | None, tensor: Tensor) -> Tensor:
    """Stands for a result that nothing reads any more, and takes no memory."""
    value = math.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)


class _Results:
    """What the blocks have returned for each batch. Past a budget, that goes to disk."""

    def __init__(self, place: Workplace) -> None:
        self._place, self._used, self._room = place, 0, -1
        self._kept: dict[tuple[int, int], tuple[Any, torch.device | None]] = {}
        self._blanks: dict[str, tuple[Any, torch.device | None]] = {}  # by their shapes
        self._last_readers = defaultdict[int, dict[int, float]](dict)  # by batch, and by stage

    def _keep(self, tensor: Tensor) -> Tensor:
        if self._room < 0:
            free = torch.cuda.mem_get_info(tensor.device)[0] if tensor.is_cuda else 0
            self._room = max(_MOST_IN_MEMORY, free // 3)
        if self._used + tensor.nbytes > self._room and is_mapped(
            copy := spilled(tensor, self._place.pager.folder)
        ):
            return copy
        self._used += tensor.nbytes
        return tensor.detach().clone()

    def put(self, key: tuple[int, int], result: object, last_reader: float) -> None:
        """`key` is a batch and a stage. What only this stage had still to read is forgotten."""
        (turn, stage), device = key, next((t.device for t in tensors_in(result)), None)
        self._kept[key], live = (copy_of(result, self._keep), device), self._last_readers[turn]
        for spent in [earlier for earlier, last in live.items() if last <= stage]:
            self._forget((turn, spent))
            del live[spent]
        live[stage] = last_reader

    def _forget(self, key: tuple[int, int]) -> None:
        result, device = self._kept[key]
        self._used -= sum(t.nbytes for t in tensors_in(result) if not is_mapped(t))
        form = repr([(path, getattr(y, "shape", type(y))) for path, y in leaves_of(result)])
        if form not in self._blanks:
            self._blanks[form] = copy_of(result, partial(_blank, device)), None
        self._kept[key] = self._blanks[form]

    def get(self, key: tuple[int, int]) -> object:
        """A copy, since the next block may change its input."""
        if key not in self._kept:
            raise Enough
        result, device = self._kept[key]
        if device is None:
            return result
        copy = copy_of(result, lambda tensor: tensor.to(device, copy=True))
        release(tensors_in(result))
        return copy


class Walk:
    def __init__(
        self,
        model: nn.Module,
        chain: Chain,
        named: Iterable[Named],
        forward: Forward | None,
        place: Workplace,
    ) -> None:
        self.model, self.chain, self.forward, self.place = model, chain, forward, place
        self.named, self._results = list(named), _Results(place)
        self._stages = {block: stage for stage, block in enumerate(chain.blocks)}
        self._outside = outside_of(chain.blocks, model)
        self.stage = self.turn = 0  # which batch is running
        self.is_in_stage = self._advances = False  # or else it is repeating what came before

    def _each_stage(self) -> Generator[int, None, None]:
        for stage in range(len(self.chain.blocks) + 1):
            self.stage = stage
            own = self._own_modules()
            pages = (
                self.place.pager.keeping_pages([*own, *self._outside])
                if own
                else contextlib.nullcontext()
            )
            with self.place.holding(own), pages:
                yield self.stage

    @contextlib.contextmanager
    def running(self) -> Iterator[Iterator[int]]:
        """Gives the stages, and has the weights of each on the device in turn."""
        with (
            self.place.running(self.model),
            around_blocks(self.chain.blocks, self._on_block),
            contextlib.closing(self._each_stage()) as stages,
        ):
            yield stages

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.chain.blocks)

    def _own_modules(self) -> list[nn.Module]:
        return [] if self.is_last else list(self.chain.blocks[self.stage].modules())

    def _on_block(self, block: nn.Module, proceed: Function) -> object:
        stage = self._stages[block]
        if stage < self.stage:
            self.is_in_stage = stage == self.stage - 1
            return self._results.get((self.turn, stage))
        if stage == self.stage:  # or else this batch goes past the stage's block
            self.is_in_stage, result = True, proceed()
            if self._advances:
                self._results.put((self.turn, stage), result, self.chain.last_readers[stage])
        raise Enough

    def run(self, advances: bool, before: Callable[[], object] = lambda: None) -> None:
        """Runs this stage on each batch. If it `advances`, the next stage gets what it gives."""
        self._advances = advances
        for turn, (name, batch) in enumerate(self.named):
            self.turn, self.is_in_stage = turn, self.stage == 0
            before()
            with contextlib.suppress(Enough):
                run_batch(self.model, self.place.fetched(batch), self.forward, name)

    @contextlib.contextmanager
    def with_weights(self, others: dict[Tensor, Tensor]) -> Iterator[None]:
        """Has this stage's block compute with other weights in place of some."""
        tables = [parameters_of(module) for module in self._own_modules()]
        before = [dict(table) for table in tables]
        try:
            for table in tables:
                for name, weight in table.items():
                    if (
                        other := others.get(self.place.originals.get(id(weight), weight))
                    ) is not None:
                        table[name] = nn.Parameter(other, False)
            yield
        finally:
            for table, was in zip(tables, before, strict=True):
                table.update(was)

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        snapshot = Snapshot([*self._outside, *self._own_modules()])
        try:
            yield
        finally:
            snapshot.restore()
