"""Finds the norm or layer into which a value's smoothing can be folded, by trying it on a block."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxq._torch import Args, Kwargs, parameters_of, tree_leaves
from fxq.data.calling import borrowed
from fxq.tracking.calls import Call

_NEAREST = 4  # how many of the modules that ran before a layer are tried


@dataclass(frozen=True)
class Fold:
    readers: list[str]  # the paths of the weights that take the value
    writer: str  # the module whose outputs are scaled in its place
    weight: Tensor  # that module's
    offset: int = 0  # 1 for a norm that multiplies by `1 + weight`

    def scaled(self, factors: Tensor) -> Tensor:
        """A norm's new weight."""
        weight = self.weight.to(factors.device)
        return ((weight.float() + self.offset) * factors - self.offset).to(weight.dtype)

    def representable(self, factors: Tensor) -> Tensor:
        """Centres them, for float16's sake, and takes in the rounding of a norm's new weight."""
        factors = factors / factors.log().mean().exp()
        if self.weight.dim() > 1:
            return factors
        old = self.weight.to(factors.device).float() + self.offset
        real = (self.scaled(factors).float() + self.offset) / old
        return real.where(real.isfinite() & (real > 0), factors)


@dataclass
class Folds:
    by_readers: dict[frozenset[int], Fold] = field(default_factory=dict)  # their weights' ids

    def rounding_for(self, weights: list[Tensor]) -> Callable[[Tensor], Tensor] | None:
        fold = self.by_readers.get(frozenset(map(id, weights)))
        return fold.representable if fold else None


def _is_same(got: object, wanted: object) -> bool:
    pairs = zip(tree_leaves(got), tree_leaves(wanted), strict=True)
    return all(a.equal(b) for a, b in pairs if isinstance(b, Tensor))


def _offset_of(norm: nn.Module, call: Call, factors: Tensor) -> int | None:
    """Whether its result is proportional to its weight, or to one more than that."""
    own = {name: p.float() for name, p in norm.named_parameters()}
    args = tuple(
        x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in call.args
    )
    run: Any = partial(torch.func.functional_call, norm, args=args, kwargs=call.kwargs)
    for offset in (0, 1):
        scaled = {
            k: (p + offset) * factors - offset if k == "weight" else p * factors
            for k, p in own.items()
        }
        with contextlib.suppress(RuntimeError, TypeError):
            wanted = run(own).float() * factors
            if (run(scaled) - wanted).norm() <= 1e-4 * wanted.norm() != 0:
                return offset
    return None


class _Block:
    def __init__(self, block: nn.Module, call: Call, quantized: Mapping[Tensor, str]) -> None:
        self.block, self.call, self.quantized = block, call, quantized
        self.calls: list[tuple[nn.Module, Call]] = []
        with contextlib.ExitStack() as hooks:
            for module in (
                m for m in block.modules() if parameters_of(m).get("weight") is not None
            ):
                hooks.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
            self.wanted = self._run()

    def _note(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.calls.append((module, Call(args, kwargs)))

    def _run(self) -> object:
        return self.call.fresh().on(self.block.forward)

    def _cancels(self, writer: nn.Module, readers: list[nn.Module], factors: Tensor) -> bool:
        """Powers of two leave every bit of the block's result as it was, if they cancel at all."""
        with contextlib.ExitStack() as hooks:
            hooks.enter_context(writer.register_forward_hook(lambda _, __, y: y * factors.to(y)))
            for reader in readers:
                hooks.enter_context(
                    reader.register_forward_pre_hook(lambda _, args: args[0] / factors.to(args[0]))
                )
            with contextlib.suppress(RuntimeError, TypeError):
                return _is_same(self._run(), self.wanted)
        return False

    def folds(self) -> Iterator[tuple[list[nn.Module], nn.Module, int]]:
        by_input, counts = defaultdict[int, list[int]](list), Counter(m for m, _ in self.calls)
        for turn, (module, call) in enumerate(self.calls):
            if module.weight in self.quantized and call.args and counts[module] == 1:
                by_input[id(call.args[0])].append(turn)
        for turns in by_input.values():
            readers: list[Any] = [self.calls[turn][0] for turn in turns]
            width, chance = readers[0].weight.size(-1), torch.Generator().manual_seed(0)
            factors = 2.0 ** torch.randint(3, (width,), generator=chance)
            earlier: list[Any] = self.calls[max(0, turns[0] - _NEAREST) : turns[0]]
            for writer, call in reversed(earlier):
                is_linear = type(writer) is nn.Linear
                fits = len(writer.weight) == width and (
                    is_linear or all(p.shape == (width,) for p in writer.parameters())
                )
                offset = (
                    None
                    if not fits or counts[writer] > 1
                    else 0
                    if is_linear
                    else _offset_of(writer, call, factors)
                )
                if offset is not None and self._cancels(writer, readers, factors):
                    yield readers, writer, offset
                    break


def find_folds(
    model: nn.Module,
    blocks: list[nn.Module],
    weights: Mapping[str, Tensor],
    run: Callable[[], object],
) -> Folds:
    quantized = {weight: path for path, weight in weights.items()}
    paths, found, tried = {module: path for path, module in model.named_modules()}, Folds(), set()
    owners = Counter(p for module in paths for p in module.parameters(recurse=False))

    def try_on(block: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if block in tried:
            return
        tried.add(block)
        for readers, writer, offset in _Block(block, Call(args, kwargs), quantized).folds():
            own: list[Any] = [module.weight for module in (writer, *readers)]
            if owners[own[0]] == 1:
                fold = Fold(
                    [quantized[weight] for weight in own[1:]], paths[writer], own[0], offset
                )
                found.by_readers[frozenset(map(id, own[1:]))] = fold

    with borrowed(model), contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(try_on, with_kwargs=True))
        run()
    return found
