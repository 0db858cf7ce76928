"""What the accuracy passes have chosen for one weight. Convert only applies it."""

import tempfile
from dataclasses import dataclass

import torch
from torch import Tensor

from fxq.ops.weights import per_input, per_output


class Spilled:
    """A tensor that waits in a temporary file, where memory has no room for it."""

    def __init__(self, tensor: Tensor) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fxq-")
        torch.save(tensor, f"{self._folder.name}/tensor")

    def load(self) -> Tensor:
        return torch.load(f"{self._folder.name}/tensor")

    def __deepcopy__(self, memo: object) -> "Spilled":
        return self  # a copy would delete the file when it goes

    def __del__(self) -> None:
        self._folder.cleanup()


@dataclass(frozen=True)
class Steps:
    """A scale for each output, or at 4 bits a scale and a zero point for each of its groups."""

    scale: Tensor
    zero_point: Tensor | None = None
    limit: int = 127


@dataclass(eq=False)
class Tuning:
    """All the plans that round a weight alike share one. Steps and codes do not include `gain`."""

    smoothing: Tensor | None = None  # multiplies each input channel, and so divides the weight
    gain: Tensor | None = None  # multiplies each output channel
    steps: Steps | None = None
    checksum: int = 0  # of the weight that `steps` are for
    codes: Tensor | Spilled | None = None  # on `steps`, and laid out as a layer stores them

    def smoothed(self, weight: Tensor, at: slice) -> Tensor:
        """These outputs of the weight, in float32."""
        rows = weight[at].float()
        return rows if self.smoothing is None else rows / per_input(self.smoothing, weight, at)

    def amplified(self, values: Tensor, at: slice = slice(None)) -> Tensor:
        return values if self.gain is None else values * per_output(self.gain[at], values)

    def chosen_codes(self) -> Tensor | None:
        return self.codes.load() if isinstance(self.codes, Spilled) else self.codes
