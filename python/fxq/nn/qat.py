"""What a graph gains for quantization-aware training, besides its fake quantizers."""

import torch
from torch import Tensor, nn

from fxq.observers.reading import ObserverFactory, weight_range
from fxq.ops.weights import per_output, quantize_weight, swap_channels


class FakeQuantizeWeight(nn.Module):
    """Rounds a weight as convert would at this moment. Gradients pass straight through.

    Given a batch norm's weight and variance, it rounds the folded weight and then unfolds it, so
    that the norm after the layer can go on using batch statistics.
    """

    def __init__(
        self, factory: ObserverFactory, pair_limit: bool, transposed_groups: int | None, where: str
    ) -> None:
        super().__init__()
        self.factory, self.pair_limit, self.where = factory, pair_limit, where
        self.transposed_groups = transposed_groups
        self.fake_quant_enabled = nn.Buffer(torch.tensor(True))

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.fake_quant_enabled.fill_(enabled)

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def _swapped(self, weight: Tensor) -> Tensor:
        return swap_channels(weight, self.transposed_groups) if self.transposed_groups else weight

    def forward(
        self,
        weight: Tensor,
        norm_weight: Tensor | None = None,
        variance: Tensor | None = None,
        eps: float = 0.0,
    ) -> Tensor:
        if not self.fake_quant_enabled:
            return weight
        with torch.no_grad():
            folded, gain = self._swapped(weight.detach()), torch.ones(1, dtype=torch.float64)
            if variance is not None:
                gain = norm_gain(norm_weight, variance, eps)
                folded = (folded * per_output(gain, folded)).to(weight.dtype)
            chosen = weight_range(self.factory, folded.float(), self.where)
            codes, scale = quantize_weight(
                folded, chosen.scale, chosen.limit, self.pair_limit, chosen.per_channel
            )
            # A channel that the norm switches off has nothing to round, and nothing to divide by.
            error = (codes * per_output(scale, codes) - folded) / per_output(gain, folded)
            error = self._swapped(error.nan_to_num(0, 0, 0)).to(weight.dtype)
        return weight + error


def norm_gain(weight: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    """What a batch norm in eval mode multiplies each channel by."""
    return (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
