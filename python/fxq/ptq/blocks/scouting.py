"""Learns from one small batch where a model uses its weights, and whether it is a chain."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxq._torch import Args, Function, Kwargs, tree_leaves, version_of
from fxq.data.calling import Forward, run_batch
from fxq.data.items import tensors_in
from fxq.ops.weight_calls import Role, base_id, weight_call
from fxq.ptq.blocks.walk import Chain, Named, Walk
from fxq.ptq.blocks.widening import widened_products
from fxq.ptq.blocks.workplace import Workplace, around_blocks, blocks_of
from fxq.tracking.function_mode import FunctionMode
from fxq.tracking.randomness import current_draws
from fxq.tracking.snapshot import undone

_ONLY_LOOKS = ("size", "dim", "numel", "is_floating_point", "is_contiguous", "__len__", "__get__")


@dataclass
class Use:
    """One weight's calls."""

    inputs: list[object] = field(default_factory=list)  # equal where they are the same tensor
    sizes: list[float] = field(default_factory=list)  # by which another run can be compared
    stages: set[int] = field(default_factory=set)


class _Log(FunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._weights = {base_id(p) for p in model.parameters() if p.dim() > 1}
        self._inputs, self._results = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.uses, self.chain = defaultdict[int, Use](Use), Chain()
        self.walk: Walk | None = None
        self._is_in_block = False

    def on_block(self, block: nn.Module, proceed: Function) -> object:
        self._is_in_block, result = True, None
        try:
            return (result := proceed())
        finally:
            self._note_reads(proceed, [*tensors_in(result)], None)  # which it may only pass on
            self._is_in_block, stage = False, len(self.chain.blocks)
            self.chain.blocks.append(block)
            self.chain.last_readers.append(stage + 1)
            self._results.update(dict.fromkeys(tensors_in(result), stage))

    def _note_reads(self, func: Function, given: list[object], result: object) -> None:
        looks = getattr(func, "__name__", "") in _ONLY_LOOKS and not isinstance(result, Tensor)
        for x in (x for x in given if isinstance(x, Tensor) and x in self._results and not looks):
            # The code between the blocks runs again in every later stage.
            is_moved = result is x and func is Tensor.to
            last = len(self.chain.blocks) if self._is_in_block or is_moved else math.inf
            readers = self.chain.last_readers
            readers[self._results[x]] = max(readers[self._results[x]], last)

    def on_call(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        result, call = func(*args, **kwargs), weight_call(func, args, kwargs)
        if self._results:
            self._note_reads(func, tree_leaves((args, kwargs)), result)
        is_new = self.walk is None or self.walk.is_in_stage
        if (
            is_new
            and call
            and call.role is not Role.TABLE
            and base_id(call.weight) in self._weights
        ):
            use, x = self.uses[base_id(call.weight)], call.input
            version = 0 if x.is_inference() else version_of(x)
            use.inputs.append((self._inputs.setdefault(x, object()), version))
            use.sizes.append(float(x.float().nan_to_num(1, 1, 1).abs().sum()))
            use.stages.add(len(self.chain.blocks))
        return result


class Scout:
    """It runs the model where that is."""

    def __init__(self, model: nn.Module, named: Named, forward: Forward | None) -> None:
        self._model, self._named, self._forward = model, named, forward
        with self._logging() as log:
            self._run()
            self.is_random = bool(current_draws().by_torch or current_draws().by_python)
        self.uses = dict(log.uses)  # by the id of each weight

    @contextlib.contextmanager
    def _logging(self) -> Iterator[_Log]:
        with (
            undone(self._model.modules()),
            widened_products(self._model),  # as in a walk, whose results must be the same
            torch.no_grad(),
            _Log(self._model) as log,
        ):
            yield log

    def _run(self) -> None:
        run_batch(self._model, self._named[1], self._forward, self._named[0])

    def _walks_alike(self, chain: Chain) -> bool:
        """It does not if a block leaves something for a later one, as in a shared cache."""
        walk = Walk(self._model, chain, [self._named], self._forward, Workplace())
        try:
            with self._logging() as log, walk.running() as stages:
                log.walk = walk
                for _ in stages:
                    walk.run(advances=True)
        except Exception:  # of any kind, since it is the model's
            return False
        pairs = [(use.sizes, log.uses[weight].sizes) for weight, use in self.uses.items()]
        return all(
            len(a) == len(b) and torch.tensor(a).allclose(torch.tensor(b), 1e-3, 0)
            for a, b in pairs
        )

    def chain(self) -> Chain:
        """The model's blocks, if it can be run by them. It notes the stage of each weight."""
        if not (blocks := blocks_of(self._model)):
            return Chain()
        with self._logging() as log, around_blocks(blocks, log.on_block):
            self._run()
        chain, is_spread = log.chain, any(len(use.stages) > 1 for use in log.uses.values())
        if is_spread or len(set(chain.blocks)) < len(chain.blocks) or not self._walks_alike(chain):
            return Chain()
        for weight, use in self.uses.items():
            use.stages = log.uses[weight].stages
        return chain
