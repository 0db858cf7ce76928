"""`nn.TransformerEncoder` without its nested tensors, which would bypass the linear layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


class TransformerEncoder(nn.TransformerEncoder):
    """Zeroes padding in the calls where torch's fast path does. Files know it by torch's name."""

    _with_padding = nn.TransformerEncoder.forward  # TorchScript has no `super()`
    _was_frozen = False  # so that torch would take the fast path with gradients on

    def _would_nest(self, src: Tensor, padded: Tensor) -> bool:
        if (
            self.training
            or src.dim() != 3
            or (torch.is_grad_enabled() and (src.requires_grad or not self._was_frozen))
        ):
            return False
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if (
                torch.overrides.has_torch_function((src,))
                or torch.is_autocast_enabled()
                or not torch.backends.mha.get_fastpath_enabled()
            ):
                return False
        return not bool((padded[:, :-1] & ~padded[:, 1:]).any())  # all padding comes last

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        y = self._with_padding(src, mask, src_key_padding_mask, is_causal)
        if mask is not None or src_key_padding_mask is None:
            return y
        padded = src_key_padding_mask != 0
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript only skips a plain condition)
            if torch.compiler.is_compiling():  # where torch's own does not nest either
                return y
        # The first test keeps a tracer out, which would fix the answer to the second.
        if not (bool(padded.any()) and self._would_nest(src, padded)):
            return y
        zeros = y.new_zeros(1, 1, y.size(2))
        if self.norm is not None:
            zeros = self.norm(zeros)
        return torch.where(padded.unsqueeze(2), zeros, y)


def restore_encoder(cls: type) -> nn.Module:
    """Pickles name this function, so it cannot move."""
    return object.__new__(_beneath(cls))


@functools.cache
def _beneath(cls: type) -> Any:
    """A user's subclass, whose `super().forward` is then ours."""
    members = {"__reduce_ex__": lambda self, _: (restore_encoder, (cls,), self.__getstate__())}
    return type(cls.__name__, (cls, TransformerEncoder), {**members, "__module__": cls.__module__})


def stop_nesting(encoder: Any) -> None:
    cls: Any = type(encoder)
    encoder.__class__ = TransformerEncoder if cls is nn.TransformerEncoder else _beneath(cls)
    encoder.use_nested_tensor = False
    encoder._was_frozen = not any(p.requires_grad for p in encoder.layers[0].parameters())
