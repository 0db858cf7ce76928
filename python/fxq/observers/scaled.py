"""An observer of a value whose channels will be rescaled before it is rounded."""

import torch
from torch import Tensor, nn

from fxq._torch import StateDict
from fxq.errors import CalibrationError
from fxq.ops.buffers import FixedDtypeModule


class Scaled(FixedDtypeModule):
    """The float model goes on as it was. Only the observer sees the factors."""

    factors: Tensor

    def __init__(self, observer: nn.Module, factors: Tensor) -> None:
        super().__init__()
        self.activation_post_process = observer
        self.register_buffer("factors", factors.clone())

    def forward(self, x: Tensor) -> Tensor:
        self.follow(x)
        self.activation_post_process(x * self.factors)
        return x

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: object) -> None:
        saved = state.get(f"{prefix}factors", self.factors).cpu()
        if saved.shape != self.factors.shape or not torch.allclose(saved, self.factors.cpu(), 1e-3):
            raise CalibrationError(
                f"The ranges of {prefix[:-1]!r} were saved for other factors. To resume, call "
                "fxq.equalize and fxq.smooth with the same batches as before."
            )
        super()._load_from_state_dict(state, prefix, *args)
