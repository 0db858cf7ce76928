"""A float module that `fuse_fx` needs because it sees no example."""

from torch import Tensor, nn

from fxq.nn.saved import saved


@saved()
class LinearNorm(nn.Module):
    """A linear layer and the batch norm after it.

    The norm folds into the weight only for matrices. On higher ranks it scales dimension 1, which
    is not the one that the layer writes.
    """

    def __init__(self, folded: nn.Linear, plain: nn.Linear, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.folded, self.plain = folded, plain
        self.gain, self.shift = nn.Buffer(gain), nn.Buffer(shift)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return self.folded(x)
        return (self.plain(x).movedim(1, -1) * self.gain + self.shift).movedim(-1, 1).contiguous()
