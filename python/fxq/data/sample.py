"""Samples from all over the data, for the passes that run the model more than once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxq.data.batches import Batches, Numbered, spread
from fxq.data.calling import Forward, first_call
from fxq.data.items import count_items, on_device, take_items, tensors_in
from fxq.data.padding import Padding
from fxq.distributed.ranks import Ranks


class Size(NamedTuple):
    """The limits of a sample, which is full at whichever comes first."""

    batches: int
    values: int  # 2^22 are 28 photos of 224x224
    tokens: int


FOR_STATISTICS, FOR_4_BITS = Size(128, 1 << 22, 1 << 13), Size(2048, 1 << 22, 1 << 17)
FOR_ERRORS = Size(32, 1 << 20, 1 << 10)
MOST_TOKENS = 1 << 24
_MOST_BATCHES = 1 << 15
_SPARE = 8  # one item in so many may be held out


@dataclass(frozen=True)
class Piece:
    """Some items of a batch, or all of it."""

    number: int
    batch: Any
    items: list[int] | None = None

    def __len__(self) -> int:
        return 1 if self.items is None else len(self.items)

    def value(self) -> Any:
        is_whole = self.items is None or len(self.items) == count_items(self.batch)
        return self.batch if is_whole else take_items(self.batch, self.items or [])


def _rank_of(batch: object) -> tuple[int, list[float]]:
    """The largest come first, as a model that carries state from batch to batch expects."""
    tensors = [tensor for tensor in tensors_in(batch) if not tensor.is_complex()]
    sums = [float(tensor.cpu().sum(dtype=torch.float64).nan_to_num()) for tensor in tensors]
    return -sum(len(tensor) for tensor in tensors if tensor.dim()), sums


def _are_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.dim() <= 2


def _some_of(pieces: list[Piece], count: int) -> list[Piece]:
    """Takes `count` items, evenly from all the pieces."""
    places = [(i, item) for i, piece in enumerate(pieces) for item in piece.items or [0]]
    chosen = defaultdict[int, list[int]](list)
    for i, item in (places[k] for k in spread(len(places), min(count, len(places)))):
        chosen[i].append(item)
    return [
        Piece(pieces[i].number, pieces[i].batch, pieces[i].items and items)
        for i, items in chosen.items()
    ]


class Data:
    """Batches, less the items that are held out to measure errors on. It reads them when asked."""

    def __init__(self, batches: Batches, is_shard: bool = False, tokens: int | None = None) -> None:
        self.batches, self.forward = batches, batches.forward
        self.is_shard = is_shard  # every rank takes part, and all get the same samples
        self.tokens = tokens  # the size of the techniques' sample, if the user has chosen it
        self.unseen: list[Numbered] = []  # other batches, which take the place of held-out items
        self._held: list[Piece] = []
        self._samples: dict[Size, Sample] = {}

    def _whole(self, number: int, batch: object) -> Piece:
        count = count_items(batch) if self.batches.has_items else None
        return Piece(number, batch, None if count is None else list(range(count)))

    def _rest_of(self, number: int, batch: object) -> Piece | None:
        piece = self._whole(number, batch)
        for held in (held for held in self._held if held.number == number):
            # A loader that shuffles gives another batch this number in each pass.
            if held.batch is batch or _rank_of(held.batch) == _rank_of(batch):
                left = sorted(set(piece.items or ()) - set(held.items or ()))
                return Piece(number, batch, left) if left else None
        return piece

    def _share(self, piece: Piece, size: Size) -> float:
        """How much of a sample it fills."""
        module, call = first_call(self.batches.model, piece.batch, self.forward)
        padding, shares = Padding.of(module, call), [0.0]
        for tensor in tensors_in(call):
            real = padding.real(tensor.shape[:2])
            count = tensor.numel() * (1 if real is None else float(real.float().mean()))
            shares.append(count / (size.tokens if _are_tokens(tensor) else size.values))
        return max(shares) * len(piece) / len(self._whole(piece.number, piece.batch))

    def _rests(self, drawn: list[Numbered], size: Size) -> list[Piece]:
        some = (drawn[i] for i in spread(len(drawn), min(len(drawn), size.batches) or 1))
        rests = (self._rest_of(number, self.batches.formed(batch)) for number, batch in some)
        return [piece for piece in rests if piece is not None]

    def _pieces(self, size: Size, portion: float = 1) -> list[Piece]:
        """Picks the items of a sample. They are at most this portion of all, and may be none."""
        drawn = self.batches.draw()
        pieces = self._rests(drawn, size)
        if not pieces:  # they are the very batches that were held out
            held = {piece.number for piece in self._held}
            pieces = self._rests([each for each in drawn if each[0] not in held] or drawn, size)
        items, filled = sum(map(len, pieces)), sum(self._share(piece, size) for piece in pieces)
        most = int(items * portion * max(1, len(drawn) / size.batches))
        count = min(most, math.ceil(items / max(filled, 1)))
        return _some_of(pieces, count) if count else []

    def _pooled(self, size: Size, own: Callable[[], list[Piece]]) -> "Sample":
        """Pools the ranks' pieces into one sample. `own` gives this rank's."""
        if not self.is_shard:
            return Sample([(piece.number, piece.value()) for piece in own()], self.forward)
        ranks = Ranks(True)
        values = ranks.each(lambda: [piece.value() for piece in own()])
        parts = ranks.gathered((on_device(values, "cpu"), self._fill(values, size)))
        if len({repr(list(map(_rank_of, part))) for part, _ in parts}) == 1:
            parts = parts[:1]  # every rank has been given all the data
        pooled = sorted((value for part, _ in parts for value in part), key=_rank_of)
        filled = max(1, sum(share for _, share in parts), len(pooled) / size.batches)
        device = next((tensor.device for tensor in tensors_in(values)), torch.device("cpu"))
        taken = spread(len(pooled), math.ceil(len(pooled) / filled) or 1)
        numbered = [(i, on_device(pooled[i], device)) for i in taken]
        return Sample(numbered, self.forward, " of the ranks' pooled sample")

    def _fill(self, values: list[Any], size: Size) -> float:
        return sum(self._share(self._whole(0, value), size) for value in values)

    def sample(self, size: Size = FOR_STATISTICS) -> "Sample":
        if size not in self._samples:
            self._samples[size] = self._pooled(size, lambda: self._pieces(size))
        return self._samples[size]

    def for_statistics(self, has_4_bits: bool) -> "Sample":
        if self.tokens is None:
            return self.sample(FOR_4_BITS if has_4_bits else FOR_STATISTICS)
        values = FOR_STATISTICS.values * self.tokens // FOR_STATISTICS.tokens
        return self.sample(
            Size(
                max(FOR_STATISTICS.batches, min(self.tokens // 16, _MOST_BATCHES)),
                values,
                self.tokens,
            )
        )

    def smallest(self) -> tuple[str, Any]:
        """A batch on which the model shows its structure. It is the same on every rank."""
        name, batch = next(self.sample(FOR_ERRORS).named())
        return name, self.batches.shortened(batch, 1 if self.batches.has_items else None)

    def from_all_over(self) -> Iterator[object]:
        """Yields the batches that are at hand, which are the same on every rank."""
        if self.is_shard:
            return (batch for _, batch in self.sample().named())
        return (self.batches.formed(batch) for _, batch in self.batches.draw())

    def hold_out(self) -> "Sample":
        """Takes items out of all that follows, if there are enough. It comes before any sample."""
        if self.unseen:
            return Sample(self.unseen, self.forward, " of those held out")

        def own() -> list[Piece]:
            self._held = self._pieces(FOR_ERRORS, 1 / _SPARE)
            return self._held

        return self._pooled(FOR_ERRORS, own)

    def held_out(self) -> Iterator[Numbered]:
        return ((piece.number, piece.value()) for piece in self._held)

    def __iter__(self) -> Iterator[Numbered]:
        for number, batch in self.batches:
            if not self._held:
                yield number, batch
            elif (piece := self._rest_of(number, batch)) is not None:
                yield number, piece.value()


class Sample:
    def __init__(self, numbered: list[Numbered], forward: Forward | None, whose: str = "") -> None:
        # In one order, since float sums depend on it, and ranks should agree with one process.
        self._numbered = sorted(numbered, key=lambda pair: _rank_of(pair[1]))
        self.forward, self._whose = forward, whose

    def __len__(self) -> int:
        return len(self._numbered)

    def named(self) -> Iterator[tuple[str, Any]]:
        return ((f"calibration batch {n}{self._whose}", batch) for n, batch in self._numbered)

    def tokens(self) -> int:
        """In the first input of each batch, with its padding."""
        firsts = (tensor for _, batch in self._numbered for tensor in tensors_in(batch)[:1])
        return sum(tensor.numel() for tensor in firsts if _are_tokens(tensor))
