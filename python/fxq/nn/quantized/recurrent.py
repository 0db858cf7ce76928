"""LSTM and GRU on dynamic or weight-only linear layers. The gates and the state stay in float."""

import itertools
import re
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxq._torch import forget_rnn_weights, rnn_weight_names
from fxq.errors import InputError
from fxq.nn.quantized.base import refuse_gradient
from fxq.nn.quantized.weighted import WeightedLayer
from fxq.nn.saved import saved
from fxq.ops.devices import library
from fxq.ops.recurrent import recurrent

_STORED = re.compile(r"(weight|bias)_(ih|hh|hr)_l(\d+)(_reverse)?")


def _even_steps(
    rows: Tensor,
    h: Tensor,
    c: Tensor | None,
    reverse: bool,
    given: list[Tensor],
    places: list[int],
    *how: object,
) -> Any:
    weights = [None if place < 0 else given[place] for place in places]
    return torch.ops.fxq.recurrent(
        rows, [len(h)] * (len(rows) // len(h)), h, c, reverse, weights, *how
    )


library.define(
    "recurrent_even(Tensor rows, Tensor h, Tensor? c, bool reverse, Tensor[] given, int[] places, "
    "int quant_max, int group_size, str engine) -> (Tensor, Tensor, Tensor)"
)
library.impl("recurrent_even", _even_steps, "CompositeExplicitAutograd")


@torch.jit.unused
def _traceable(
    rows: Tensor,
    counts: list[int],
    h: Tensor,
    c: Tensor | None,
    reverse: bool,
    weights: list[Tensor | None],
    quant_max: int,
    group_size: int,
    engine: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """torch.jit.trace can record no list of sizes, so this op finds them from its tensors."""
    if counts[0] is not counts[-1] and counts[0] != counts[-1]:
        raise InputError("torch.jit.trace would fix the lengths of a packed sequence. Pad it.")
    given, numbers = [weight for weight in weights if weight is not None], itertools.count()
    places = [-1 if weight is None else next(numbers) for weight in weights]
    return torch.ops.fxq.recurrent_even(
        rows, h, c, reverse, given, places, quant_max, group_size, engine
    )


@saved("is_lstm reverse quant_max group_size")
class Direction(nn.Module):
    """One layer, in one direction. Its children have the names of torch's weights."""

    debug: Final[bool]
    is_lstm: Final[bool]

    def __init__(self, is_lstm: bool, reverse: bool, layers: dict[str, WeightedLayer]) -> None:
        super().__init__()
        self.is_lstm, self.reverse = is_lstm, reverse
        self.ih, self.hh, self.hr = layers["ih"], layers["hh"], layers.get("hr")
        self.debug, self.engine = self.hh.debug, getattr(self.hh, "engine", "")
        self.quant_max = getattr(self.hh, "row_quant_max", 0)
        self.group_size = getattr(self.hh, "group_size", 0)

    def forward(
        self, rows: Tensor, counts: list[int], h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Runs over time. `rows` has each step's sequences, and `counts` how many those are."""
        refuse_gradient(h)
        refuse_gradient(c)
        weights = self.hh.operands()
        if self.hr is not None:
            weights = weights + self.hr.operands()
        cell: Tensor | None = c.float() if self.is_lstm else None
        steps = (self.ih(rows).float(), counts, h.float(), cell, self.reverse)
        how = (weights, self.quant_max, self.group_size, self.engine)
        if torch.jit.is_tracing():
            y, h, c = _traceable(*steps, *how)
        elif self.debug:
            y, h, c = recurrent(*steps, *how)
        else:
            y, h, c = torch.ops.fxq.recurrent(*steps, *how)
        return y.to(rows.dtype), h.to(rows.dtype), c.to(rows.dtype)


class _Int8Recurrent(nn.Module):
    """A float layer becomes one in place, and so keeps its attributes, hooks and base class."""

    # torch's versions look after a list of the float weights.
    _apply = nn.Module._apply
    __setattr__ = nn.Module.__setattr__
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    def flatten_parameters(self) -> None:
        """Does nothing, but models call it."""

    def __getattr__(self, name: str) -> Any:
        match = _STORED.fullmatch(name)
        if match is None or name not in rnn_weight_names(self):
            return super().__getattr__(name)
        kind, part, layer, reverse = match.groups()
        direction = self.directions[int(layer) * (1 + self.bidirectional) + bool(reverse)]
        return getattr(getattr(direction, part), kind)

    def _on_rows(
        self, rows: Tensor, counts: list[int], state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        both = 2 if self.bidirectional else 1
        size = [self.num_layers * both, counts[0]]
        h = rows.new_zeros(size + [self.proj_size if self.proj_size > 0 else self.hidden_size])  # noqa: RUF005
        c = rows.new_zeros(size + [self.hidden_size])  # noqa: RUF005
        if state is not None:
            if state[0].shape != h.shape or state[1].shape != c.shape:
                raise InputError(f"The state must have shape {h.shape}, not {state[0].shape}.")
            h, c = state
        outputs, hs, cs = [rows][:0], [h][:0], [c][:0]
        for index, direction in enumerate(self.directions):
            output, last_h, last_c = direction(rows, counts, h[index], c[index])
            outputs, hs, cs = outputs + [output], hs + [last_h], cs + [last_c]  # noqa: RUF005
            if len(outputs) == both:
                rows, outputs = torch.cat(outputs, 1), outputs[:0]
                if self.training and index + 1 < len(self.directions):
                    rows = F.dropout(rows, self.dropout)
        return rows, torch.stack(hs), torch.stack(cs)

    @torch.jit.unused
    def _on_packed(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        packed: Any = x
        rows, counts, by_length, back = packed
        if state is not None and by_length is not None:
            state = (state[0][:, by_length], state[1][:, by_length])
        rows, h, c = self._on_rows(rows, counts.tolist(), state)
        result: Any = PackedSequence(rows, counts, by_length, back)
        return (result, h, c) if back is None else (result, h[:, back], c[:, back])

    def _run(self, x: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        if not isinstance(x, Tensor):
            return self._on_packed(x, state)
        if x.dim() == 2:
            if state is not None:
                state = (state[0].unsqueeze(1), state[1].unsqueeze(1))
            y, h, c = self._on_rows(x, [1] * x.size(0), state)
            return y, h.squeeze(1), c.squeeze(1)
        if x.dim() != 3:
            raise InputError(f"A recurrent layer takes 2 or 3 dimensions, not {x.dim()}.")
        x = x.transpose(0, 1) if self.batch_first else x
        y, h, c = self._on_rows(x.flatten(0, 1), [x.size(1)] * x.size(0), state)
        y = y.unflatten(0, (x.size(0), x.size(1)))
        return y.transpose(0, 1) if self.batch_first else y, h, c


class Int8LSTM(_Int8Recurrent, nn.LSTM):
    def forward(  # type: ignore[override]
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, h, c = self._run(input, hx)
        return y, (h, c)


class Int8GRU(_Int8Recurrent, nn.GRU):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        y, h, _ = self._run(input, None if hx is None else (hx, hx))
        return y, h


INT8_CLASSES: dict[type, type] = {nn.LSTM: Int8LSTM, nn.GRU: Int8GRU}


def become_int8(module: Any) -> None:
    """Changes a float layer's class in place. Its `directions` have yet to be set."""
    module.__class__ = INT8_CLASSES[type(module)]
    forget_rnn_weights(module)


def matrices_of(rnn: nn.Module) -> list[str]:
    """The names of its weights in the order in which they run, even those that are tied."""
    return [name for name in rnn_weight_names(rnn) if name.startswith("weight")]
