"""`nn.MultiheadAttention` with a linear layer for each projection, which fxq can quantize."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxq._torch import (
    buffers_of,
    children_of,
    parameters_of,
    set_members,
)
from fxq.nn.quantized.tensor_subclass import read_only

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    def as_parameter(tensor: Tensor, source: Tensor) -> nn.Parameter:
        return nn.Parameter(tensor.detach().clone(), source.requires_grad)

    layer = nn.Linear(weight.size(1), len(weight), bias is not None, device="meta")
    layer.weight = weight if isinstance(weight, nn.Parameter) else as_parameter(weight, weight)
    if bias is not None:
        layer.bias = bias if isinstance(bias, nn.Parameter) else as_parameter(bias, bias)
    return layer


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask).to(like).masked_fill(mask, -math.inf)


class Attention(nn.MultiheadAttention):
    """Attention with separate projections. It keeps the attributes that torch's layers read."""

    __jit_unused_properties__ = ["in_proj_weight", "in_proj_bias"]  # noqa: RUF012
    __constants__ = ["batch_first"]  # noqa: RUF012
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear

    def __init__(self, original: nn.MultiheadAttention) -> None:
        vars(self).update(vars(original))
        state: dict[str, Any] = dict(parameters_of(original))
        others = {k: child for k, child in children_of(original).items() if k != "out_proj"}
        set_members(self, others, {k: state.get(k) for k in ("bias_k", "bias_v")}, buffers_of(self))
        vars(self).pop("bias_k", None), vars(self).pop("bias_v", None)
        with torch.enable_grad():  # so that the parts tell whether the whole is trained
            packed, bias = state["in_proj_weight"], state["in_proj_bias"]
            apart = [state[f"{name}_weight"] for name in _PROJECTIONS]
            weights = apart if packed is None else packed.chunk(3)
            biases = [None] * 3 if bias is None else bias.chunk(3)
        for name, weight, bias in zip(_PROJECTIONS, weights, biases, strict=True):
            self.add_module(name, _linear(weight, bias))
        self.add_module("out_proj", _linear(original.out_proj.weight, original.out_proj.bias))

    @property
    def in_proj_weight(self) -> Tensor | None:  # type: ignore[override]
        if "in_proj_weight" in parameters_of(self):
            return parameters_of(self)["in_proj_weight"]
        weights = [self.q_proj.weight, self.k_proj.weight, self.v_proj.weight]
        return read_only(torch.cat(weights)) if self.kdim == self.vdim == self.embed_dim else None

    @property
    def in_proj_bias(self) -> Tensor | None:  # type: ignore[override]
        if "in_proj_bias" in parameters_of(self):
            return parameters_of(self)["in_proj_bias"]
        biases: list[Any] = [self.q_proj.bias, self.k_proj.bias, self.v_proj.bias]
        return None if biases[0] is None else read_only(torch.cat(biases))

    def __getattr__(self, name: str) -> Any:
        layer, _, kind = name.rpartition("_")
        if layer in _PROJECTIONS and kind == "weight":
            return None if self.kdim == self.vdim == self.embed_dim else getattr(self, layer).weight
        return super().__getattr__(name)

    def _heads(self, x: Tensor, is_batched: bool, learned: Tensor | None) -> Tensor:
        """Splits into `[batch, head, position, feature]`, with any learned position last."""
        if not is_batched:
            x = x.unsqueeze(0)
        elif not self.batch_first:
            x = x.transpose(0, 1)
        if learned is not None:
            x = torch.cat([x, learned.to(x.dtype).expand(x.size(0), 1, -1)], 1)
        return x.unflatten(2, (self.num_heads, -1)).transpose(1, 2)

    def _mask(self, q: Tensor, by_pair: Tensor | None, by_key: Tensor | None) -> Tensor | None:
        mask: Tensor | None = None
        if by_pair is not None:
            mask = _additive(by_pair, q)
            mask = mask if by_pair.dim() == 2 else mask.unflatten(0, (-1, self.num_heads))
        if by_key is not None:
            padding = _additive(by_key, q).reshape(q.size(0), 1, 1, -1)
            mask = padding if mask is None else mask + padding
        added = int(self.bias_k is not None) + int(self.add_zero_attn)
        return F.pad(mask, (0, added)) if mask is not None and added > 0 else mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal only describes attn_mask, which must be given too.")
        is_batched = query.dim() == 3
        q = self._heads(self.q_proj(query), is_batched, None)
        k = self._heads(self.k_proj(key), is_batched, self.bias_k)
        v = self._heads(self.v_proj(value), is_batched, self.bias_v)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        # As in torch, the hint takes the mask's place wherever the fused kernel can use it.
        by_hint = is_causal and key_padding_mask is None and not need_weights
        mask = None if by_hint else self._mask(q, attn_mask, key_padding_mask)
        rate = self.dropout if self.dropout > 0 and self.training else 0.0
        weights: Tensor | None = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            shares = (scores if mask is None else scores + mask).softmax(-1)
            shares = F.dropout(shares, rate) if rate > 0 else shares
            mixed, shares = shares @ v, shares.mean(1) if average_attn_weights else shares
            weights = shares if is_batched else shares[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate, by_hint)
        mixed = mixed.transpose(1, 2).flatten(2)
        if not is_batched:
            return self.out_proj(mixed[0]), weights
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), weights


def split_attention(layer: nn.MultiheadAttention) -> nn.Module:
    """One whose weights are computed on each call, as pruning does, stays as it is."""
    names = {name for name, _ in layer.named_parameters()}
    apart = {f"{name}_weight" for name in _PROJECTIONS}
    stored = {
        "in_proj_weight",
        "in_proj_bias",
        "bias_k",
        "bias_v",
        "out_proj.weight",
        "out_proj.bias",
    }
    return Attention(layer) if names <= stored | apart else layer


class Projection(nn.Linear):
    """In training, a projection whose weights stay in its attention, under torch's names."""

    COMPUTED = ("weight", "bias")

    def __getattr__(self, name: str) -> Any:
        if name not in self.COMPUTED:
            return super().__getattr__(name)
        held, index = parameters_of(vars(self)["attention"]), vars(self)["index"]
        whole = held[f"in_proj_{name}"]
        if whole is None:
            return held.get(f"{_PROJECTIONS[index]}_{name}")
        return whole[index * self.out_features : (index + 1) * self.out_features]


def join_projections(attention: Attention) -> None:
    """Gives it the parameters that float has, so that float's checkpoints and optimizers fit."""

    def joined(parts: list[Any]) -> nn.Parameter | None:
        return None if parts[0] is None else nn.Parameter(torch.cat(parts), parts[0].requires_grad)

    layers = [getattr(attention, name) for name in _PROJECTIONS]
    weights, biases = ([parameters_of(m).pop(name) for m in layers] for name in Projection.COMPUTED)
    is_packed = attention.kdim == attention.vdim == attention.embed_dim
    apart = (
        {} if is_packed else {f"{k}_weight": w for k, w in zip(_PROJECTIONS, weights, strict=True)}
    )
    held = {**apart, "in_proj_weight": joined(weights) if is_packed else None}
    held |= {"in_proj_bias": joined(biases), **parameters_of(attention)}
    parameters_of(attention).clear()  # in place, since a graph may share it
    parameters_of(attention).update(held)
    for index, layer in enumerate(layers):
        layer.__class__ = Projection
        vars(layer).update(attention=attention, index=index)


def split_projections(attention: Attention) -> None:
    """Undoes `join_projections`."""
    for layer in (getattr(attention, name) for name in _PROJECTIONS):
        if isinstance(layer, Projection):
            own = _linear(layer.weight, layer.bias)
            layer.__class__ = nn.Linear  # type: ignore[assignment]
            del vars(layer)["attention"], vars(layer)["index"]
            parameters_of(layer).update(parameters_of(own))
    for name in parameters_of(attention).keys() - {"bias_k", "bias_v"}:
        del parameters_of(attention)[name]
