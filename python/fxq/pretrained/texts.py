"""Calibration batches from a file of plain text or JSON Lines, of any size."""

import heapq
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from fxq.errors import CalibrationError

_CHARACTERS = 16  # that are kept for each token that is wanted. Few tokens have half as many.
_PASSAGE, _LONGEST_LINE = 1 << 13, 1 << 26  # characters
_SHORTEST_WINDOW, _LONGEST_WINDOW = 512, 2048  # tokens

Batches = list[dict[str, Tensor]]
Document = str | list[Any]  # a text, or the messages of a chat


def _passages(file: TextIO) -> Iterator[str]:
    """Runs of whole lines, less the blank ones."""
    lines, size = list[str](), 0
    for line in filter(str.strip, iter(lambda: file.readline(_PASSAGE), "")):
        lines.append(line)
        if (size := size + len(line)) >= _PASSAGE:
            yield "".join(lines)
            lines, size = [], 0
    yield from filter(None, ["".join(lines).rstrip("\n")])


def _record(line: str) -> Document:
    try:
        record = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        kind = (
            "opens a JSON array"
            if line.lstrip().startswith("[")
            else "is not one whole JSON object"
        )
        raise ValueError(kind) from error
    if not isinstance(record, dict):
        raise ValueError(f"is a JSON {'array' if isinstance(record, list) else 'value'}")
    messages, text = record.get("messages"), record.get("text")
    if isinstance(messages, list) and messages:
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise ValueError('has messages that are not objects with a "role" and a "content"')
        return messages
    if isinstance(text, str) or (
        text is None and not messages and record.keys() & {"text", "messages"}
    ):
        return (text or "").encode(errors="replace").decode()  # JSON allows half a surrogate pair
    raise ValueError(f'has no string "text" and no list "messages", but {list(record)!s:.80}')


def _records(file: TextIO) -> Iterator[Document]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        try:
            if len(line) == _LONGEST_LINE:
                raise ValueError(f"has over {_LONGEST_LINE:,} characters")
            # Files that have been joined have a byte-order mark at each seam.
            document = _record(line.lstrip("\ufeff")) if line.strip() else ""
        except ValueError as error:
            raise CalibrationError(
                f"Line {number} of {file.name!r} {error}. JSON Lines has one object on each line, "
                'such as {"text": "..."}.'
            ) from error
        if not isinstance(document, str) or document.strip():
            yield document


def _drawn(documents: Iterable[Document], characters: int) -> list[Document]:
    """A reservoir sample, in random order."""
    kept, held, chance = list[tuple[float, int, int, Document]](), 0, random.Random(0)
    for number, document in enumerate(documents):
        size = min(len(str(document)), _PASSAGE)
        heapq.heappush(kept, (chance.random(), number, size, document))
        held += size
        while held - kept[0][2] >= characters:
            held -= heapq.heappop(kept)[2]
    return [document for *_, document in sorted(kept, reverse=True)]


class Texts:
    def __init__(self, path: Path, tokens: int, spare: int = 0) -> None:
        """`spare` more tokens are held out, if the file has them."""
        self.name, self.tokens, self.spare = repr(str(path)), tokens, spare
        try:
            with path.open(encoding="utf-8-sig") as file:
                start = file.buffer.peek()  # type: ignore[attr-defined]
                if b"\0" in start:
                    raise UnicodeError
                opening = b"".join(start.decode("utf-8-sig", "ignore").encode().split())
                is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
                self.has_records = is_json or opening.startswith((b'{"', b'[{"'))
                documents = _records(file) if self.has_records else _passages(file)
                self.documents = _drawn(documents, (tokens + spare) * _CHARACTERS)
        except OSError as error:
            raise CalibrationError(f"Cannot read {self.name}: {error.strerror}.") from error
        except UnicodeError as error:
            raise CalibrationError(
                f"{self.name} is not UTF-8 text. Unpack it, or save it as UTF-8."
            ) from error
        if not self.documents:
            raise CalibrationError(
                f"{self.name} is empty. Calibration needs text like your users'."
            )

    def _as_chat(self, tokenizer: Any, messages: list[Any]) -> str:
        if not tokenizer.chat_template:
            raise CalibrationError(
                f'{self.name} has "messages", but this tokenizer has no chat template. Give the '
                'records a "text" in their place.'
            )
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # of any kind, since the template is the model's
            raise CalibrationError(
                f"The chat template fails on a record of {self.name}, {messages!s:.200}: {error}"
            ) from error

    def _rows(self, tokenizer: Any, window: int) -> Iterator[list[int]]:
        def ids(text: str) -> list[int]:
            return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

        bare, marked = ids("a"), tokenizer("a")["input_ids"]
        lead = marked.index(bare[0]) if bare else 0
        before, after, waiting = marked[:lead], marked[lead + len(bare) :], list[int]()
        room = window - len(before) - len(after)
        for document in self.documents:
            if not isinstance(document, str):
                yield ids(self._as_chat(tokenizer, document))[:window]
                continue
            waiting += ids(document[: (self.tokens + self.spare) * _CHARACTERS])
            whole = len(waiting) if self.has_records else len(waiting) // room * room
            yield from (before + waiting[i : i + room] + after for i in range(0, whole, room))
            waiting = waiting[whole:]
        yield from [before + waiting + after] if waiting else []

    def batches(
        self, tokenizer: Any, positions: int | None, batch_tokens: int
    ) -> tuple[Batches, Batches]:
        """Returns those to calibrate on, and those that are held out."""
        window = min(max(_SHORTEST_WINDOW, self.tokens // 128), _LONGEST_WINDOW)
        window = min(window, positions or window, tokenizer.model_max_length)
        rows = filter(None, self._rows(tokenizer, window))
        return _stacked(rows, self.tokens, batch_tokens), _stacked(rows, self.spare, batch_tokens)


def _stacked(rows: Iterator[list[int]], tokens: int, batch_tokens: int) -> Batches:
    """Rows of one length make a batch, so that none needs padding."""
    by_length = defaultdict[int, list[list[int]]](list)
    while tokens > 0 and (row := next(rows, [])[:tokens]):
        by_length[len(row)].append(row)
        tokens -= len(row)
    stacks = (torch.tensor(same).split(max(1, batch_tokens // n)) for n, same in by_length.items())
    return [{"input_ids": ids} for ids in itertools.chain(*stacks)]
