"""Batch norms with fixed statistics that spell out their own arithmetic, as detectors have them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import buffers_of, children_of, parameters_of
from fxq.tracking.snapshot import undone

_STATE = ("running_mean", "running_var", "weight", "bias")


class FrozenBatchNorm(nn.Module):
    """A frozen batch norm as `F.batch_norm`, with the original's buffers under their names."""

    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        self.eps = getattr(frozen, "eps", 1e-5)
        buffers_of(self).update(buffers_of(frozen))

    def forward(self, x: Tensor) -> Tensor:
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        return F.batch_norm(x, *state, False, 0.0, self.eps)  # type: ignore[arg-type]


def is_frozen_norm(module: nn.Module) -> bool:
    """Tells a frozen batch norm by what it computes, since each library has its own class."""
    if children_of(module) or parameters_of(module) or buffers_of(module).keys() != set(_STATE):
        return False
    with undone([module]), torch.device("cpu"):
        chance = torch.Generator().manual_seed(0)
        # With values of its own, a module that has no weights yet gets the same answer.
        buffers_of(module).update({name: torch.rand(8, generator=chance) + 0.5 for name in _STATE})
        buffers_of(module)["running_var"] = torch.logspace(-7, 0, 8)
        x = torch.randn(2, 8, 3, 3, generator=chance)
        try:
            wanted = FrozenBatchNorm(module)(x)
            for module.training in (False, True):
                torch.testing.assert_close(module.forward(x.clone()), wanted, rtol=1e-3, atol=1e-3)
        except Exception:
            return False
    return True
