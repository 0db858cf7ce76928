"""The statistics of a layer's inputs: means, extremes, the Hessian, and some rows."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq._torch import Function
from fxq.locks import cached_property
from fxq.ops.definitions import pad_order
from fxq.ops.geometry import for_each_axis, zero_padding
from fxq.ops.weight_calls import Role, WeightCall

KEPT_ROWS = 256
_FLUSH = 1024  # rows, below which a product is inefficient
_PANEL = 192  # columns of the Hessian
_WILD, _NORMS_KEPT = 8, 4096  # times the median norm, of so many rows
_RECURRING = 3  # times, and once more for each `_NORMS_KEPT` rows
_SUMS, _PEAKS = ("_count", "_sums", "_squares"), ("_high", "half_peaks", "row_peaks")


@dataclass(frozen=True)
class Needs:
    rows: int  # how many to look at
    some_rows: bool = False  # to measure errors on
    extremes: bool = False
    hessian_width: int = 0  # the most inputs in a block of the Hessian
    keeps_sinks: bool = False  # large rows that recur are left as they are


def blocks_for(inputs: int, most: int) -> tuple[int, int]:
    """How many blocks, and how wide. The last may reach past the inputs."""
    count = -(-inputs // most)
    return count, -(-inputs // count)


def in_blocks(values: Tensor, most: int, fill: float = 0) -> Tensor:
    """Splits `[groups, rows, inputs]` into `[groups * blocks, rows, width]`."""
    count, width = blocks_for(values.size(2), most)
    extra = count * width - values.size(2)
    filled = F.pad(values, (0, extra), value=fill) if extra else values
    return filled.unflatten(2, (count, width)).transpose(1, 2).flatten(0, 1)


def with_silence_filled(sizes: Tensor) -> Tensor:
    """A channel that a sample never used may be anything later, so it counts as a typical one."""
    is_live = sizes > 1e-12 * sizes.amax(-1, keepdim=True)
    typical = sizes.where(is_live, math.nan).nanmedian(-1, keepdim=True).values
    return sizes.where(is_live, typical.nan_to_num(1))


def _windows(call: WeightCall) -> tuple[Tensor, Tensor]:
    """The input as `[pixels, channels]`, and a view of each window's pixels, by their numbers."""
    kernel = list(call.weight.shape[2:])
    stride, dilation = (for_each_axis(call.options[k], len(kernel)) for k in ("stride", "dilation"))
    padding = pad_order(zero_padding(call.options["padding"], kernel, dilation))
    x = F.pad(call.input.movedim(1, -1), [0, 0, *padding])
    numbers = torch.arange(math.prod(x.shape[:-1]), device="cpu").view(x.shape[:-1])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        numbers = numbers.unfold(1 + axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.flatten(0, -2).contiguous(), numbers


def _is_in_panels(hessian: Tensor) -> bool:
    return hessian.is_cpu and hessian.size(1) > 2 * _PANEL


def _add_products(hessian: Tensor, blocks: Tensor) -> None:
    """Adds `blocks.mT @ blocks`. In panels, it leaves out most of what is below the diagonal."""
    if blocks.dtype != torch.float32:
        hessian += torch.bmm(blocks.mT, blocks, out_dtype=torch.float32)
    elif not _is_in_panels(hessian):
        hessian += blocks.mT @ blocks
    else:
        for total, columns in zip(hessian, blocks.mT.contiguous(), strict=True):
            for start in range(0, len(columns), _PANEL):
                # As a 1x1 conv it goes to oneDNN, which on AMD's CPUs takes half of MKL's time.
                at, pixels = slice(start, start + _PANEL), columns[None, None, : start + _PANEL]
                products = F.conv2d(pixels.permute(0, 3, 1, 2), columns[at, :, None, None])
                total[: at.stop, at] += products[0, :, 0].T


class Statistics:
    """Accumulates on the device, without waiting for it. A row is `[groups, inputs]`."""

    def __init__(
        self, groups: int, inputs: int, needs: Needs, batches: int, device: torch.device
    ) -> None:
        self.groups, self.needs, self.batches = groups, needs, batches
        zeros = partial(torch.zeros, dtype=torch.float32, device=device)
        self.positions = 0  # of all the rows, which the extremes are from
        self._random, self._batch, self._items = torch.Generator(), 0, 0
        self._count = self._sums = self._squares = self._low = self._high = zeros(())
        self.half_peaks = zeros(())  # of each channel, in every other item of a batch
        self.row_peaks = zeros(())  # of each input, in the rows that were looked at
        self.rows, self._norms, self._lots = (
            zeros(0, groups, inputs),
            zeros(0),
            torch.zeros(0, device="cpu"),
        )
        self._largest = zeros(_NORMS_KEPT * needs.keeps_sinks)  # norms
        self._marks = [zeros(0).long()]  # a number for each row, by which repeats are known
        self._probe = torch.arange(groups * inputs, device="cpu").square().sin().to(device)
        self._waiting: list[Tensor] = []
        self.pivots: Tensor | None = None  # GPTQ's, if the other techniques are to go by them
        count, width = blocks_for(inputs, needs.hessian_width) if needs.hessian_width else (0, 0)
        self.hessian = zeros(groups * count, width, width)

    def start_batch(self, number: int) -> None:
        """The rows that are drawn from a batch do not depend on which rank has it."""
        self._random.manual_seed(number)
        self._batch, self._items = number, 0

    def _some_places(self, total: int) -> Tensor:
        self.positions += total
        if total <= (most := -(-self.needs.rows // self.batches)):
            return torch.arange(total, device="cpu")
        return torch.randperm(total, generator=self._random, device="cpu")[:most]

    def _some_rows(self, call: WeightCall) -> Tensor:
        """Samples the rows that a call multiplies the weight by."""
        if call.role is Role.CONV:
            pixels, numbers = _windows(call)
            sizes = numbers.shape[: call.weight.dim() - 1]
            flat = self._some_places(math.prod(sizes))
            place = (flat // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes))
            rows = pixels.index_select(0, numbers[tuple(place)].flatten().to(pixels.device))
            return rows.unflatten(0, (len(flat), -1)).mT.flatten(1)
        x = call.input.reshape(-1, call.input.size(-1))
        places = self._some_places(len(x))
        return x if len(places) == len(x) else x.index_select(0, places.to(x.device))

    def _widen(self, call: WeightCall) -> None:
        x = call.input.movedim(1, -1) if call.role is Role.CONV else torch.atleast_2d(call.input)
        x, others = x.unsqueeze(1), list(range(1, x.dim()))
        low, high = x.amin(others).float(), x.amax(others).float()  # of each item and channel
        if not x.is_cpu or not (high - low).isfinite().all():
            x = x.float().nan_to_num(0, 0, 0)
            low, high = x.amin(others), x.amax(others)
        self._low = self._low.minimum(low.amin(0))
        self._high = self._high.maximum(high.amax(0))
        if len(peaks := high.maximum(-low)[(self._batch * len(x) + self._items) % 2 :: 2]):
            self.half_peaks = self.half_peaks.maximum(peaks.amax(0))
        self._items += len(x)

    def _flush(self) -> None:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            _add_products(self.hessian, in_blocks(rows.transpose(0, 1), self.needs.hessian_width))

    def _recurring_norm(self, norms: Tensor) -> Tensor:
        norms = torch.cat([self._largest, norms])
        self._largest = norms.topk(len(self._largest)).values
        return self._largest[min(_RECURRING + self.positions // _NORMS_KEPT, _NORMS_KEPT) - 1]

    def _tamed(self, given: Tensor) -> Tensor:
        """One wild row would otherwise outweigh all the rest. An unusable one becomes zeros."""
        rows = given.to(torch.float32, copy=True)
        norms = torch.linalg.vector_norm(rows, dim=1)
        is_usable = norms < 1e15  # NaN fails this too, and larger squares would overflow
        self._count = self._count + is_usable.sum()
        halves = (
            v.where(is_usable, 0).view(torch.int32).long() >> 7 for v in (rows @ self._probe, norms)
        )
        self._marks.append(next(halves) * (1 << 32) + next(halves))
        known = norms.where(is_usable & (norms > 0), math.nan)
        self._norms = torch.cat([self._norms[:_NORMS_KEPT], known])
        most = _WILD * self._norms.nanmedian()
        if self.needs.keeps_sinks:
            most = most.maximum(2 * self._recurring_norm(known.nan_to_num(0)))
        shares = (most / known).clamp(max=1).nan_to_num(0)
        return rows.mul_(shares.unsqueeze(1)).nan_to_num_(0)

    def _keep(self, rows: Tensor, lots: Tensor) -> None:
        """Every row has the same chance, whichever call it is from."""
        lots, chosen = torch.cat([self._lots, lots]).sort(stable=True)
        self._lots, chosen = lots[:KEPT_ROWS], chosen[:KEPT_ROWS].to(rows.device, non_blocking=True)
        self.rows = torch.cat([self.rows, rows]).index_select(0, chosen)

    def add(self, call: WeightCall) -> None:
        if not call.input.numel():
            return
        rows = self._tamed(self._some_rows(call)).unflatten(1, (self.groups, -1))
        self._sums = self._sums + rows.sum(0)
        self._squares = self._squares + rows.square().sum(0)
        if self.needs.extremes:
            self._widen(call)
        if self.needs.some_rows:
            self._keep(rows, torch.rand(len(rows), generator=self._random, device="cpu"))
            self.row_peaks = self.row_peaks.maximum(rows.abs().amax(0).flatten())
        if self.needs.hessian_width:
            # A GPU multiplies the model's own narrow floats many times faster, and as exactly.
            is_narrow = rows.is_cuda and call.input.element_size() == 2
            self._waiting.append(rows.to(call.input.dtype) if is_narrow else rows)
            if sum(map(len, self._waiting)) >= _FLUSH:
                self._flush()

    def share(self) -> dict[str, Any]:
        """All but the Hessian, for other ranks to `join`."""
        self._flush()
        own = {
            name: getattr(self, name).cpu() for name in (*_SUMS, *_PEAKS, "_low", "rows", "_lots")
        }
        return own | {"marks": torch.cat(self._marks).cpu().unique(), "positions": self.positions}

    def join(self, shares: list[dict[str, Any]]) -> None:
        """Becomes the statistics of all these shares, of which its own is one."""
        device = self.hessian.device
        ways: dict[str, Function] = {
            **dict.fromkeys(_SUMS, torch.add),
            **dict.fromkeys(_PEAKS, torch.maximum),
            "_low": torch.minimum,
        }
        for name, way in ways.items():
            setattr(self, name, reduce(way, (share[name] for share in shares)).to(device))
        self.rows, self._lots = self.rows[:0], self._lots[:0]
        for share in shares:
            self._keep(share["rows"].to(device), share["_lots"])
        self._marks = [share["marks"] for share in shares]
        self.positions = sum(share["positions"] for share in shares)

    @cached_property
    def count(self) -> int:
        """Of the rows that were looked at."""
        return int(self._count)

    @property
    def mean(self) -> Tensor:
        return self._sums / self._count

    @property
    def mean_square(self) -> Tensor:
        return self._squares / self._count

    @property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The least and the most of each channel, with zero between them."""
        return self._low, self._high

    @cached_property
    def distinct(self) -> int:
        """About how many of the rows differ. A dummy example repeats a few."""
        return max(1, len(torch.cat(self._marks).cpu().unique()))

    def take_hessian(self) -> Tensor:
        """Returns the Hessian of each block, which the caller may overwrite."""
        self._flush()
        hessian, self.hessian = self.hessian, self.hessian.new_zeros(0)
        for block in hessian if _is_in_panels(hessian) else ():
            block.triu_().add_(block.triu(1).T)
        return hessian
