"""Applies the techniques to a prepared model, a block at a time to bound the memory."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxq.data.calling import progress
from fxq.data.sample import Data
from fxq.distributed.ranks import Ranks
from fxq.errors import warn
from fxq.io.shards import within
from fxq.ptq.blocks.scouting import Scout
from fxq.ptq.blocks.walk import Chain, Walk
from fxq.ptq.blocks.workplace import Workplace, blocks_of
from fxq.ptq.calibration import observers_replaced
from fxq.ptq.techniques.layers import Layer, layers_of
from fxq.ptq.techniques.statistics import Statistics
from fxq.ptq.techniques.survey import gather
from fxq.ptq.techniques.tasks import Foldable, Task, Techniques, tasks_for
from fxq.tracking.randomness import private_draws

_LEAST_BUDGET = 1 << 28  # bytes
_ENOUGH_ROWS_AT_4_BITS, _LEAST_ROWS_AT_4_BITS = 8192, 1024

_Choices = dict[str, Tensor]


def _shared_out(tasks: list[Task], ranks: Ranks) -> dict[Task, int]:
    """Gives the longest task to the rank that has the least so far."""
    loads, owners = [0] * ranks.count, {}
    for task in sorted(tasks, key=Task.work, reverse=True):
        owners[task] = rank = loads.index(min(loads))
        loads[rank] += task.work()
    return owners


class _Driver:
    def __init__(
        self, model: nn.Module, tasks: list[Task], scout: Scout, data: Data, place: Workplace
    ) -> None:
        self.tasks, self.scout, self.place, self.ranks = tasks, scout, place, Ranks(data.is_shard)
        layers = [layer for task in tasks for layer in task.layers]
        has_4_bits = any(layer.is_low_bit for layer in layers)
        sample = data.for_statistics(has_4_bits)
        # Later blocks make up for a little of what earlier ones lose, in a third more time. That
        # suits those who have chosen a large sample. At 8 bits there is too little to make up for.
        self.propagates = has_4_bits and sample.tokens() > _ENOUGH_ROWS_AT_4_BITS
        size = sum(layer.weight.nbytes for layer in layers)
        self.spills = place.pager.is_on or (place.is_frugal and size > _LEAST_BUDGET)
        is_small = sum(map(Task.size, tasks)) <= _LEAST_BUDGET
        is_one_stage = is_small and not (self.propagates or place.is_streaming)
        chain = Chain() if is_one_stage else scout.chain()
        if not all(self.ranks.gathered(bool(chain.blocks))):
            chain = Chain()
        self.budget = max(
            _LEAST_BUDGET, 2 * size // max(len(chain.blocks), 20 if place.is_frugal else 4)
        )
        own = list(enumerate(sample.named()))[self.ranks.own :: self.ranks.count]
        self.numbers, self.batches = [number for number, _ in own], len(sample)
        self.walk = Walk(model, chain, (named for _, named in own), data.forward, place)
        kinds = [(x.where, x.use.mode.value, x.format.layout) for x in layers]
        self.name = hashlib.sha256(repr(kinds).encode()).hexdigest()[:12]
        self.rows_at_4_bits: list[int] = []

    def _by_stage(self) -> dict[int, list[Task]]:
        blocks = self.walk.chain.blocks
        homes, stage = dict[int, int](), 0
        # A block that only other batches run is tuned with the one that follows it.
        for block in blocks_of(self.walk.model):
            homes |= dict.fromkeys(map(id, block.parameters()), stage)
            stage = blocks.index(block) + 1 if block in blocks else stage
        found = defaultdict[int, list[Task]](list)
        for task in self.tasks:
            weight = id(task.layers[0].stored)
            seen = self.scout.uses.get(weight) if blocks else None
            found[min(seen.stages) if seen else homes.get(weight, len(blocks))].append(task)
        return found

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        model = self.walk.model
        draws = private_draws(model.modules()) if self.scout.is_random else contextlib.nullcontext()
        with self.walk.leaving_no_trace(), draws, torch.no_grad():
            yield

    def _gathered(self, tasks: list[Task], advances: bool) -> dict[Layer, Statistics]:
        found = {}
        for (layer, *_), needs in (sharers for task in tasks for sharers in task.sharers):
            device = self.place.device or layer.stored.device
            found[layer] = Statistics(layer.groups, layer.inputs, needs, self.batches, device)
        uses = (self.scout.uses.get(id(layer.stored)) for layer in found)
        runs_once = self.walk.forward is None and all(use and len(use.sizes) == 1 for use in uses)
        with self._undisturbed():
            self.ranks.each(lambda: gather(self.walk, found, self.numbers, advances, runs_once))
        if self.ranks.count > 1:
            own = self.ranks.each(lambda: [statistics.share() for statistics in found.values()])
            for statistics, *shares in zip(found.values(), *self.ranks.gathered(own), strict=True):
                statistics.join(shares)
                self.ranks.add_up(statistics.hessian)
        self.rows_at_4_bits += [s.distinct for layer, s in found.items() if layer.is_low_bit]
        return found

    def _solved(self, tasks: list[Task], found: dict[Layer, Statistics]) -> _Choices:
        owners = _shared_out(tasks, self.ranks)

        def own() -> _Choices:
            choices: _Choices = {}
            for i, task in enumerate(tasks):
                if owners[task] == self.ranks.own:
                    with task.fetched(self.place):
                        choices |= {f"{i}/{k}": v for k, v in task.solve(found).items()}
            return choices

        parts = self.ranks.gathered(self.ranks.each(own))
        return {name: value for part in parts for name, value in part.items()}

    def _tune(self, tasks: list[Task], step: str, advances: bool) -> bool:
        """Whether the walk has advanced, which it has not if an earlier run did this step."""
        journal = self.place.journal  # which only the first rank has
        earlier = self.ranks.of_first(lambda: journal.read(step) if journal else None)
        choices = (
            self._solved(tasks, self._gathered(tasks, advances)) if earlier is None else earlier
        )
        if earlier is None:
            choices = self.ranks.each(lambda: journal.write(step, choices) if journal else choices)
        if self.spills:
            spilled = self.place.pager.spill(list(choices.values()))
            choices = dict(zip(choices, spilled, strict=True))
        by_task = defaultdict[int, _Choices](dict)
        for key, value in choices.items():
            number, _, name = key.partition("/")
            by_task[int(number)][name] = value
        for i, task in enumerate(tasks):
            task.take(by_task[i])
        return earlier is None and advances

    def _advance(self, tasks: list[Task]) -> None:
        rounded: dict[Tensor, Tensor] = {}
        for task in tasks if self.propagates else ():
            with task.fetched(self.place):
                for layer in task.layers:
                    if layer.stored not in rounded:  # not every expert of a stack has a task
                        rounded[layer.stored] = layer.stored.to(layer.weight.device, copy=True)
                    layer.part_of(rounded[layer.stored]).copy_(layer.rounded())
        with self.walk.with_weights(rounded), self._undisturbed():
            self.ranks.each(lambda: self.walk.run(advances=True))

    def run(self) -> None:
        by_stage, walk = self._by_stage(), self.walk
        last, is_shown = max(by_stage), self.place.shows_progress
        with (
            walk.running() as stages,
            progress(
                itertools.islice(stages, last + 1), "Tuning", "block", last + 1, is_shown
            ) as bar,
        ):
            for stage in bar:
                tasks, has_advanced = by_stage[stage], False
                groups = list(within(self.budget, ((task, task.size()) for task in tasks)))
                for i, group in enumerate(groups):
                    advances = group is groups[-1] and stage < last and not self.propagates
                    has_advanced = self._tune(group, f"{self.name}-{stage}-{i}", advances)
                if stage < last and not has_advanced:
                    self._advance(tasks)


def apply(
    techniques: Techniques,
    model: nn.Module,
    data: Data,
    place: Workplace | None = None,
    foldable: Foldable | None = None,
) -> None:
    if all(choice is False for choice in vars(techniques).values()):
        return
    if not (layers := layers_of(model)):
        return
    with observers_replaced(model, lambda *_: nn.Identity()):
        scout = Scout(model, data.smallest(), data.forward)
    if not (tasks := tasks_for(layers, techniques, scout, data.tokens, foldable)):
        return
    with observers_replaced(model, lambda *_: nn.Identity()):
        (driver := _Driver(model, tasks, scout, data, place or Workplace())).run()
    for task in tasks:
        task.finish()
    if driver.rows_at_4_bits and (most := max(driver.rows_at_4_bits)) < _LEAST_ROWS_AT_4_BITS:
        warn(
            f"4-bit weights need about {_ENOUGH_ROWS_AT_4_BITS:,} different tokens or rows to be "
            f"rounded well, and at least {_LEAST_ROWS_AT_4_BITS:,}. These batches gave {most:,}."
        )
