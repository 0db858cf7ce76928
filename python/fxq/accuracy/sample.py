"""The first few batches, kept for the passes that have to run the model more than once."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fxq.calibration import Batches, Forward, first_call
from fxq.capture.batch_copy import copy_of
from fxq.distributed.calibration import from_all_ranks

# A sample is full at whichever of these comes first. 2^22 values are 28 photos of 224x224.
_BATCHES, _VALUES, _TOKENS = 128, 1 << 22, 1 << 13


def _dense(leaves: Iterable[Any]) -> list[Tensor]:
    tensors = (leaf for leaf in leaves if isinstance(leaf, Tensor))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def _tensors(batch: Any) -> list[Tensor]:
    return _dense(tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch))


def _rank_of(batch: Any) -> tuple[int, list[float]]:
    """The largest come first, as a model that carries state from batch to batch expects."""
    tensors = [tensor for tensor in _tensors(batch) if not tensor.is_complex()]
    sums = [float(tensor.cpu().sum(dtype=torch.float64).nan_to_num()) for tensor in tensors]
    return -sum(len(tensor) for tensor in tensors if tensor.dim()), sums


def _are_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.dim() <= 2


@dataclass
class Sample:
    """It reads nothing until it is used."""

    model: nn.Module
    source: Batches
    forward: Forward | None = None
    is_shard: bool = False  # every rank takes part, and all get the same sample

    def _share(self, batch: Any) -> float:
        """How much of a sample this batch fills."""
        tensors = _dense(first_call(self.model, batch, self.forward).leaves())
        shares = (t.numel() / (_TOKENS if _are_tokens(t) else _VALUES) for t in tensors)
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
        parts = from_all_ranks(tree_map_only(Tensor, Tensor.cpu, own), failure)
        turns = itertools.zip_longest(*([[batch] for batch in part] for part in parts))
        taken = self._until_full(wrapped[0] for turn in turns for wrapped in turn if wrapped)
        device = next((tensor.device for tensor in _tensors(own)), "cpu")
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), list(taken))

    @cached_property
    def _batches(self) -> list[tuple[int, Any]]:
        own = self._until_full(self.source.looking_ahead())
        numbered = enumerate(self._from_all_ranks() if self.is_shard else own)
        # In one order, since float sums depend on it, and ranks should agree with one process.
        return sorted(numbered, key=lambda pair: _rank_of(pair[1]))

    def __len__(self) -> int:
        return len(self._batches)

    def named(self) -> Iterator[tuple[str, Any]]:
        """Copies, since a forward may change its arguments."""
        whose = " of the ranks' pooled sample" if self.is_shard else ""
        return ((f"calibration batch {n}{whose}", copy_of(batch)) for n, batch in self._batches)
