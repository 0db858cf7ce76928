"""The statistics of a layer's inputs: means, extremes, the Hessian, and some rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxq.ops.definitions import pad_order
from fxq.ops.geometry import for_each_axis, zero_padding
from fxq.ops.weight_calls import Role, WeightCall

KEPT_ROWS = 256
_WILD = 8  # times the median norm
_FLUSH = 512  # rows, below which a product is inefficient


@dataclass(frozen=True)
class Needs:
    rows: int  # how many to look at
    some_rows: bool = False  # to measure errors on
    extremes: bool = False
    hessian_width: int = 0  # the most inputs in a block of the Hessian


def blocks_for(inputs: int, most: int) -> tuple[int, int]:
    """How many blocks, and how wide. The last may reach past the inputs."""
    count = -(-inputs // most)
    return count, -(-inputs // count)


def in_blocks(values: Tensor, most: int, fill: float = 0) -> Tensor:
    """Splits `[groups, rows, inputs]` into `[groups * blocks, rows, width]`."""
    count, width = blocks_for(values.size(2), most)
    filled = F.pad(values, (0, count * width - values.size(2)), value=fill)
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
    numbers = torch.arange(math.prod(x.shape[:-1])).view(x.shape[:-1])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        numbers = numbers.unfold(1 + axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.flatten(0, -2).contiguous(), numbers


class Statistics:
    """Accumulates on the CPU. A row is `[groups, inputs]`, in the weight's own order."""

    def __init__(self, groups: int, needs: Needs, batches: int) -> None:
        self.groups, self.needs, self.batches = groups, needs, batches
        self.count = 0  # of the rows that were looked at
        self.positions = 0  # of all the rows, which the extremes are from
        self._random = torch.Generator().manual_seed(0)
        self._sums = self._squares = self._hessian = torch.zeros(())
        self._low = self._high = torch.zeros(())
        self.half_peaks = torch.zeros(())  # of each channel, in every other item of a batch
        self._items = 0
        self.row_peaks = torch.zeros(())  # of each input, in the rows that were looked at
        self.rows = self._lots = self._norms = torch.zeros(0)
        self._marks: set[float] = set()  # a number for each row, by which repeats are known
        self._waiting: list[Tensor] = []

    def _some_places(self, sizes: Sequence[int]) -> Tensor:
        self.positions += (total := math.prod(sizes))
        return torch.randperm(total, generator=self._random)[: -(-self.needs.rows // self.batches)]

    def _some_rows(self, call: WeightCall) -> Tensor:
        """Samples the rows that a call multiplies the weight by, in random order."""
        if call.role is Role.CONV:
            pixels, numbers = _windows(call)
            sizes = numbers.shape[: call.weight.dim() - 1]
            flat = self._some_places(sizes)
            place = (flat // math.prod(sizes[d + 1 :]) % size for d, size in enumerate(sizes))
            taps = numbers[tuple(place)]
            rows = pixels.index_select(0, taps.flatten().to(pixels.device))
            rows = rows.unflatten(0, (len(flat), -1)).mT.flatten(1).float()
        else:
            x = call.input.reshape(-1, call.input.size(-1))
            rows = x.index_select(0, self._some_places([len(x)]).to(x.device)).float()
        # Squares of such values would overflow, and NaN fails the test too.
        is_usable = rows.abs().amax(1) < 1e15
        return (rows if is_usable.all() else rows[is_usable]).unflatten(1, (self.groups, -1))

    def _widen(self, call: WeightCall) -> None:
        x = call.input.movedim(1, -1) if call.role is Role.CONV else torch.atleast_2d(call.input)
        x, others = x.unsqueeze(1), list(range(1, x.dim()))
        low, high = x.amin(others).float(), x.amax(others).float()  # of each item and channel
        if not (high - low).isfinite().all():
            x = x.float().nan_to_num(0, 0, 0)
            low, high = x.amin(others), x.amax(others)
        self._low = self._low.minimum(low.amin(0).cpu())
        self._high = self._high.maximum(high.amax(0).cpu())
        if len(peaks := high.maximum(-low)[self._items % 2 :: 2]):
            self.half_peaks = self.half_peaks.maximum(peaks.amax(0).cpu())
        self._items += len(x)

    def _flush(self) -> None:
        blocks = in_blocks(torch.cat(self._waiting).transpose(0, 1), self.needs.hessian_width)
        self._waiting = []
        if self._hessian.dim():
            self._hessian.baddbmm_(blocks.mT, blocks)
        else:
            self._hessian = blocks.mT @ blocks

    def _tamed(self, rows: Tensor) -> Tensor:
        """One wild row would otherwise outweigh all the rest."""
        flat = rows.flatten(1)
        norms = flat.norm(dim=1)
        self._norms = torch.cat([self._norms[: 4 * self.needs.rows], norms[norms > 0].cpu()])
        if not len(self._norms):
            return rows
        if len(self._marks) < self.needs.rows:
            probe = torch.arange(flat.size(1), device=flat.device).square().sin()
            self._marks.update((flat @ probe / self._norms[0] * 1e5).round().tolist())
        most = _WILD * float(self._norms.median())
        return rows.mul_((most / norms).clamp(max=1).view(-1, 1, 1)) if norms.max() > most else rows

    def _keep(self, rows: Tensor) -> None:
        """Every row has the same chance, whichever call it is from."""
        lots = torch.rand(len(rows), generator=self._random).sort().values[:KEPT_ROWS]
        self._lots, chosen = torch.cat([self._lots, lots]).sort(stable=True)
        self._lots, own = self._lots[:KEPT_ROWS], rows[:KEPT_ROWS].cpu()
        self.rows = (torch.cat([self.rows, own]) if len(self.rows) else own)[chosen[:KEPT_ROWS]]

    def add(self, call: WeightCall) -> None:
        if not call.input.numel() or not len(rows := self._some_rows(call)):
            return
        rows = self._tamed(rows)
        self.count += len(rows)
        self._sums = self._sums + rows.sum(0).cpu()
        self._squares = self._squares + rows.square().sum(0).cpu()
        if self.needs.extremes:
            self._widen(call)
        if self.needs.some_rows:
            self._keep(rows)
            self.row_peaks = self.row_peaks.maximum(rows.abs().amax(0).flatten().cpu())
        if self.needs.hessian_width:
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= _FLUSH:
                self._flush()

    @property
    def mean(self) -> Tensor:
        return self._sums / self.count

    @property
    def mean_square(self) -> Tensor:
        return self._squares / self.count

    @property
    def extremes(self) -> tuple[Tensor, Tensor]:
        """The least and the most of each channel, with zero between them."""
        return self._low, self._high

    @property
    def distinct(self) -> int:
        """About how many of the rows differ. A dummy example repeats a few."""
        return max(1, len(self._marks))

    def take_hessian(self) -> Tensor:
        """Returns the Hessian of each block, which the caller may overwrite."""
        if self._waiting:
            self._flush()
        hessian, self._hessian = self._hessian.cpu(), torch.zeros(())
        return hessian
