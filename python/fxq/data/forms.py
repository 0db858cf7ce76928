"""The ways from data as people have it to a batch that a model takes. A trial run picks one."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxq.data.calling import borrowed
from fxq.errors import CalibrationError
from fxq.tracking.calls import signature_of

Form = Callable[[object], object]
_LONGEST_TEXT, _GENERATED = 2048, 32  # tokens


def _texts(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        is_labelled = isinstance(batch, tuple | list) and batch and not isinstance(batch[-1], str)
        return batch[0] if is_labelled else batch
    columns = [key for key, value in batch.items() if _is_text(value)]
    return batch["text" if "text" in columns else columns[0]] if _is_clear(columns) else None


def _is_clear(columns: list[str]) -> bool:
    return "text" in columns or len(columns) == 1


def _is_text(value: object) -> bool:
    values = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(text, str) for text in values)


def tokenized(tokenizer: Any, batch: Any) -> Iterator[Any]:
    """Each text is a batch, so that none needs padding. Blank ones are left out."""
    if not _is_text(texts := _texts(batch)):
        raise CalibrationError(
            "With a tokenizer, a batch is a string, a list of strings, or a dict with one column "
            f"of them or one named 'text', not {batch!r:.80}."
        )
    longest = min(getattr(tokenizer, "model_max_length", _LONGEST_TEXT), _LONGEST_TEXT)
    for text in filter(str.strip, [texts] if isinstance(texts, str) else texts):
        yield dict(tokenizer(text, return_tensors="pt", truncation=True, max_length=longest))


def _is_numbers(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and (isinstance(value[0], Number | np.ndarray | np.generic) or _is_numbers(value[0]))
    )


def rows_of_ragged(batch: Any) -> list[object]:
    """Splits a batch of unpadded token lists into rows, since they make no tensor together."""
    columns = list(batch.values()) if isinstance(batch, Mapping) else []
    nested = (c for c in columns if isinstance(c, list) and c and isinstance(c[0], list))
    lengths = {len(column) if isinstance(column, list) else None for column in columns}
    if len(lengths) > 1 or all(len(set(map(len, column))) == 1 for column in nested):
        return [batch]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def _each(function: Form, batch: Any) -> object:
    if isinstance(batch, Mapping):
        return {key: function(value) for key, value in batch.items()}
    is_parts = isinstance(batch, tuple) or (isinstance(batch, list) and not _is_numbers(batch))
    return tuple(map(function, batch)) if is_parts else function(batch)


def _as_tensor(like: Tensor, value: object) -> object:
    """Makes an array or a list a tensor. Floats get the model's dtype, and not float64."""
    if isinstance(value, np.ndarray | np.generic) or _is_numbers(value):
        array = np.array(value)
        if array.dtype.kind in "biuf":
            dtype = like.dtype if array.dtype.kind == "f" else None
            return torch.from_numpy(array).to(like.device, dtype)
    if not isinstance(value, Tensor):
        return value
    return value.to(like) if value.is_floating_point() else value.to(like.device)


def _known_columns(model: nn.Module, batch: object) -> object:
    """Keeps the tensors that `forward` names, and so drops a dataset's text and index."""
    if not isinstance(batch, Mapping):
        return batch
    names = signature_of(model).parameters
    known = {k: v for k, v in batch.items() if k in names and isinstance(v, Tensor)}
    return known or batch


def _one_item(batch: object) -> object:
    return _each(lambda value: value[None] if isinstance(value, Tensor) else value, batch)


def _as_argument(batch: Any) -> object:
    """A list of images, as a detector takes it."""
    if not all(isinstance(x, Tensor) and x.shape[:-2] == batch[0].shape[:-2] for x in batch[:]):
        raise TypeError("not a list of images")
    return (list(batch),)


def _stacked(batch: Any) -> object:
    parts = batch if isinstance(batch[0], tuple | list) else [batch]
    return torch.stack(list(parts[0]))


def _with_decoder_inputs(model: Any, batch: object) -> object:
    """The model's own answers stand in for the labels."""
    inputs = batch if isinstance(batch, Mapping) else {model.main_input_name: batch}
    with borrowed(model):
        # Without the last option, Whisper leaves out the tokens that it starts from.
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        answers = model.generate(**inputs, max_new_tokens=_GENERATED, **options)["sequences"]
    return {**inputs, "decoder_input_ids": answers}


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True


def _in_turn(steps: tuple[Form, ...], batch: object) -> object:
    for step in steps:
        batch = step(batch)
    return batch


def forms_for(model: nn.Module, batch: object) -> Iterator[Form]:
    """Yields the ways to convert a batch, from no change at all to the most change."""
    like = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    tensors: Form = partial(_each, partial(_as_tensor, torch.empty(0).to(like)))
    ways: list[tuple[Form, ...]] = [(), (tensors,)]
    if isinstance(batch, Mapping):
        columns = (tensors, partial(_known_columns, model))
        ways += [columns, (tensors, _one_item), (*columns, _one_item)]
    else:
        lists = [(tensors, _as_argument), (tensors, _stacked)]
        ways += [*(lists if isinstance(batch, tuple | list) else ()), (tensors, _one_item)]
        ways.append((tensors, lambda image: ([image],)))
    if is_encoder_decoder(model):
        ways += [(*way, partial(_with_decoder_inputs, model)) for way in ways]
    return (partial(_in_turn, way) for way in ways)
