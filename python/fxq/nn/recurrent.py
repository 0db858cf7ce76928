"""LSTM and GRU on dynamic int8 linear layers. The gates and the state stay in float."""

import re
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxq.errors import InputError

_STORED = re.compile(r"(weight|bias)_(ih|hh|hr)_l(\d+)(_reverse)?")


class Direction(nn.Module):
    """One layer, in one direction. Its children have the names of torch's weights."""

    is_lstm: Final[bool]

    def __init__(self, is_lstm: bool, reverse: bool, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self.is_lstm, self.reverse = is_lstm, reverse
        self.ih, self.hh, self.hr = layers["ih"], layers["hh"], layers.get("hr")

    def _step(self, driven: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_lstm:
            gates = driven + self.hh(h)
            admit, keep, _, emit = gates.sigmoid().chunk(4, 1)
            c = torch.addcmul(keep * c, admit, gates.chunk(4, 1)[2].tanh())
            h = emit * c.tanh()
            return h if self.hr is None else self.hr(h), c
        own, size = self.hh(h), 2 * h.size(1)
        reset, keep = (driven[:, :size] + own[:, :size]).sigmoid().chunk(2, 1)
        return torch.lerp(torch.addcmul(driven[:, size:], reset, own[:, size:]).tanh(), h, keep), c

    def forward(
        self, rows: Tensor, counts: list[int], h: Tensor, c: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`rows` has each step's sequences in turn, and `counts` how many are still running."""
        driven = self.ih(rows).split(counts)
        outputs = list(driven)
        for step in range(len(counts)):
            at = len(counts) - 1 - step if self.reverse else step
            count = counts[at]
            if count == h.size(0):
                h, c = self._step(driven[at], h, c)
                outputs[at] = h
            else:
                running_h, running_c = self._step(driven[at], h[:count], c[:count])
                h, c = torch.cat([running_h, h[count:]]), torch.cat([running_c, c[count:]])
                outputs[at] = running_h
        return torch.cat(outputs), h, c


class _Int8Recurrent(nn.Module):
    """A float layer becomes one in place, and so keeps its attributes, hooks and base class."""

    # torch's versions look after a list of the float weights.
    _apply = nn.Module._apply
    __setattr__ = nn.Module.__setattr__
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__

    def flatten_parameters(self) -> None:
        """There is nothing to do, but models call it."""

    def __getattr__(self, name: str) -> Any:
        match = _STORED.fullmatch(name)
        if match is None or name not in self._flat_weights_names:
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
