"""The first few batches, kept for the passes that have to run the model more than once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fxq.calibration import Batches, Forward, copy_of, first_call
from fxq.errors import CalibrationError

# A sample is full at whichever of these comes first. 2^22 values are 28 photos of 224x224.
_BATCHES, _VALUES, _TOKENS = 128, 1 << 22, 1 << 13


def _tensors(batch: Any) -> list[Tensor]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _fingerprint(batch: Any) -> list[float]:
    return [float(t.cpu().sum(dtype=torch.float64).nan_to_num()) for t in _tensors(batch)]


@dataclass
class Sample:
    """It reads nothing until it is used."""

    model: nn.Module
    source: Batches
    forward: Forward | None = None
    is_shard: bool = False  # every rank takes part, and all get the same sample

    def _share(self, batch: Any) -> float:
        """How much of a sample this batch fills."""
        tensors = _tensors(batch) or first_call(self.model, batch, self.forward).leaves()
        shares = (
            t.numel() / (_TOKENS if t.dtype in (torch.int32, torch.int64) else _VALUES)
            for t in tensors
            if isinstance(t, Tensor)
        )
        return max([1 / _BATCHES, *shares])

    def _until_full(self, batches: Iterable[Any]) -> Iterator[Any]:
        filled = 0.0
        for batch in batches:
            yield batch
            if (filled := filled + self._share(batch)) >= 1:
                return

    def _from_all_ranks(self) -> list[Any]:
        own: list[Any] = []
        failure = None
        try:
            own = list(self._until_full(self.source.looking_ahead()))
        except Exception as error:
            failure = error
        described = failure and f"{type(failure).__name__}: {failure}"
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (tree_map_only(Tensor, Tensor.cpu, own), described))
        if failure:
            raise failure
        for rank, (_, described) in enumerate(gathered):
            if described:
                raise CalibrationError(f"Calibration failed on rank {rank}, with {described}")
        turns = itertools.zip_longest(*([[batch] for batch in part] for part, _ in gathered))
        taken = self._until_full(wrapped[0] for turn in turns for wrapped in turn if wrapped)
        device = next((tensor.device for tensor in _tensors(own)), "cpu")
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), list(taken))

    @cached_property
    def _batches(self) -> list[Any]:
        own = self._until_full(self.source.looking_ahead())
        # In one order, since float sums depend on it, and ranks should agree with one process.
        return sorted(self._from_all_ranks() if self.is_shard else own, key=_fingerprint)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        """Copies, since a forward may change its arguments."""
        return map(copy_of, self._batches)
