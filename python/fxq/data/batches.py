"""The user's batches, in a form that the model takes."""

import heapq
import itertools
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from fxq.capture.weight_log import Uses, WeightLog
from fxq.data.calling import BATCH_FORMS, Forward, borrowed, called_with, first_call
from fxq.data.forms import Form, forms_for, is_encoder_decoder, rows_of_ragged, tokenized
from fxq.data.items import count_items, is_empty, take_items, with_few_tokens
from fxq.errors import CalibrationError, warn
from fxq.locks import cached_property
from fxq.tracking.batch_copy import copy_of, leaves_of
from fxq.tracking.calls import signature_of
from fxq.tracking.snapshot import Snapshot

# A sample is drawn from so many batches or bytes of a stream, and no more than the last are kept.
MOST_READ, _MOST_BYTES_READ, _MOST_BYTES_KEPT = 10_000, 1 << 33, 1 << 29
_OPAQUE = 1 << 22  # the bytes of an object that does not say, such as a photo in PIL


Numbered = tuple[int, object]  # a batch, and its place in the data


def spread(total: int, count: int) -> list[int]:
    """One index from each of `count` equal stretches, at random within it, against any period."""
    ends, chance = [total * i // count for i in range(count + 1)], random.Random(0)
    return [chance.randrange(*pair) for pair in itertools.pairwise(ends) if pair[0] < pair[1]]


def _count(batches: Iterable[object]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _bytes_in(leaf: object) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    if isinstance(leaf, str | bytes | Number | Sequence | Mapping | None):
        return sys.getsizeof(leaf)
    return getattr(leaf, "nbytes", _OPAQUE)


def bytes_of(batch: object) -> int:
    return sum(_bytes_in(leaf) for _, leaf in leaves_of(batch))


def _has_index(source: object) -> bool:
    """One that gives what iterating does, which a loader's may not."""
    if isinstance(source, IterableDataset) or not hasattr(source, "__getitem__"):
        return False
    is_table = isinstance(source, np.ndarray) or hasattr(source, "column_names")  # of `datasets`
    return is_table or isinstance(source, Sequence) or not isinstance(source, Iterable)


class Batches:
    """Numbered batches. They can be iterated once, or any number of times after `draw`."""

    def __init__(
        self,
        batches: Any,
        model: nn.Module,
        forward: Forward | None = None,
        tokenizer: Any = None,
        may_be_empty: bool = False,
        is_costly: bool = False,
    ) -> None:
        if isinstance(batches, Tensor | Mapping | str) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            raise CalibrationError(
                f"batches must be an iterable of batches, such as a DataLoader, not a "
                f"{type(batches).__name__}. For a single batch, pass [batch]."
            )
        self.source, self.model, self.forward, self.tokenizer = batches, model, forward, tokenizer
        self.is_costly = is_costly  # each run reads the model's weights from elsewhere
        self.count = _count(batches)
        self._rest = self._usable(enumerate(batches))
        # Copied, since a loader may reuse its tensors.
        self._head = [(n, copy_of(batch)) for n, batch in itertools.islice(self._rest, 1)]
        if not self._head and not may_be_empty:
            raise CalibrationError("batches is empty. Calibration needs at least one with data.")
        self._drawn: list[Numbered] | None = None
        self._is_whole = self._was_cut = False  # of what was drawn
        self._formed: dict[int, object] = {}  # by the id of a batch that is kept
        self._form: Form = lambda batch: batch
        if self._head and forward is None:
            self._settle_form()

    def _usable(self, numbered: Iterable[Numbered]) -> Iterator[Numbered]:
        for number, batch in numbered:
            parts: Iterable[Any] = [batch] if self.forward else rows_of_ragged(batch)
            if self.tokenizer is not None:
                parts = tokenized(self.tokenizer, batch)
            yield from ((number, part) for part in parts if not is_empty(part))

    # ---- Forms

    def _runs(self, batch: object) -> bool:
        try:
            with borrowed(self.model):
                called_with(self.forward)(self.model, copy_of(batch))
        except Exception:  # of any kind, since it is the model's
            return False
        return True

    def _uses_every_weight(self, batch: object) -> bool:
        uses: dict[int, Uses] = {}
        with WeightLog(self.model, uses, str):
            runs = self._runs(batch)
        return runs and (self.is_costly or all(u.roles or u.is_read for u in uses.values()))

    def shortened(self, batch: object, items: int | None) -> object:
        """Cuts a batch to a few items and tokens, unless the model then leaves a weight unused."""
        is_many = items and (count_items(batch) or 0) > items
        short = with_few_tokens(take_items(batch, list(range(items or 0))) if is_many else batch)
        return short if short is not batch and self._uses_every_weight(short) else batch

    def _splits(self, batch: object, count: int) -> bool:
        try:
            with borrowed(self.model):
                before = Snapshot(self.model.modules())
                # One item may pass by broadcasting, and three by being enough.
                for items in ([0], [0, 1, 2])[: 1 + (count > 3)]:
                    called_with(self.forward)(self.model, take_items(batch, items))
                return not before.changed()
        except Exception:
            return False

    @cached_property
    def has_items(self) -> bool:
        """Whether some items of a batch are a batch too, for a model that keeps no state."""
        if not self._head or (count := count_items(self.first)) is None:
            return False
        short = with_few_tokens(self.first)
        return self._splits(short, count) or (
            short is not self.first and self._splits(self.first, count)
        )

    def _settle_form(self) -> None:
        raw = self._head[0][1]
        first_call(self.model, raw, None)  # which raises if labels cannot be told apart
        if self.has_items:  # and so the batch runs as it is
            return
        del self.has_items
        for form in forms_for(self.model, raw):
            try:
                batch = form(raw)
            except Exception:
                continue
            if self._runs(batch):
                self._form, self._formed = form, {id(raw): batch}
                return
        names = signature_of(self.model).parameters
        if isinstance(raw, Mapping) and not raw.keys() & names.keys():
            raise CalibrationError(
                f"The model does not run on the first batch, whose keys are {list(raw)}, while its "
                f"forward takes {list(names)}. Rename them. {BATCH_FORMS}"
            )
        if is_encoder_decoder(self.model) and not hasattr(self.model, "generate"):
            raise CalibrationError(
                "This encoder-decoder does not run on the first batch. Add decoder_input_ids to "
                "each batch, or labels if the model takes them."
            )

    def formed(self, batch: Any) -> object:
        """Puts a batch that `draw` gave in the form that the model takes."""
        if id(batch) not in self._formed:
            self._formed[id(batch)] = self._form(batch)
        return self._formed[id(batch)]

    @property
    def first(self) -> object:
        return self.formed(self._head[0][1])

    # ---- Reading

    def _from_stream(self) -> list[Numbered]:
        """Draws a reservoir sample, in which each batch has the same chance to be kept."""
        kept: list[tuple[float, int, int, Numbered]] = []
        chance, read, held = random.Random(0), 0, 0
        self._is_whole = True
        for place, (number, batch) in enumerate(itertools.chain(self._head, self._rest)):
            if place >= MOST_READ or read >= _MOST_BYTES_READ:
                self._is_whole, self._was_cut = False, True
                break
            size = bytes_of(batch)
            heapq.heappush(kept, (chance.random(), place, size, (number, copy_of(batch))))
            read, held = read + size, held + size
            while held > _MOST_BYTES_KEPT and len(kept) > 1:
                held, self._is_whole = held - heapq.heappop(kept)[2], False
        return [numbered for *_, numbered in sorted(kept, key=lambda entry: entry[1])]

    def _by_index(self, count: int) -> list[Numbered]:
        if isinstance(self.source, list | tuple) and self.tokenizer is None:  # it is all in memory
            self._is_whole = True
            return [*self._head, *self._rest]
        most = min(MOST_READ, _MOST_BYTES_KEPT // max(1, bytes_of(self._head[0][1])) + 1)
        self._is_whole = count <= most
        rows = ((i, copy_of(self.source[i])) for i in spread(count, min(count, most)))
        return list(self._usable(rows)) or self._head

    def draw(self) -> list[Numbered]:
        """Batches from all over the data, in their order and in bounded memory."""
        if self._drawn is None:
            by_index = self._head and _has_index(self.source) and self.count
            self._drawn = self._by_index(self.count or 0) if by_index else self._from_stream()
        return self._drawn

    def _again(self) -> Iterator[Numbered]:
        is_endless = self._was_cut and self.count is None
        is_spent = is_endless or self._is_whole or isinstance(self.source, Iterator)
        again = iter(()) if is_spent else self._usable(enumerate(self.source))
        if head := list(itertools.islice(again, 1)):
            return itertools.chain(head, again)
        if self._was_cut:
            warn(
                f"Calibration used only the start of these batches: it reads {MOST_READ:,} batches "
                f"or {_MOST_BYTES_READ >> 30} GiB of a stream. Shuffle it, or pass a list."
            )
        return iter(self.draw())

    def __iter__(self) -> Iterator[Numbered]:
        is_new = self._drawn is None
        for number, batch in itertools.chain(self._head, self._rest) if is_new else self._again():
            is_known = id(batch) in self._formed
            yield number, self._formed[id(batch)] if is_known else self._form(batch)
