"""A model for each thing that a file has to hold. Any process can build them again by name.

The files in saved/format* load into these, so add cases and never change one.
"""

from collections import namedtuple
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fxq
from helpers import PER_TENSOR, batch, chain, conv, linear, norm, small_cnn

Pair = namedtuple("Pair", "scores features")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm, self.b = conv(), norm(), conv(groups=4)

    def forward(self, x):
        return F.relu(self.b(F.hardswish(self.norm(self.a(x)))) + x)


class EveryOp(nn.Module):
    """Each of fxq's modules that moves or combines quantized values."""

    def __init__(self):
        super().__init__()
        self.first, self.block, self.gate = conv(), Block(), conv()
        self.up, self.last, self.head = nn.ConvTranspose2d(8, 4, 2, 2), conv(), linear(4, 3)
        self.shift = nn.Buffer(torch.randn(3))

    def forward(self, x):
        x = self.block(F.max_pool2d(self.first(x), 2))
        gated = x * self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()
        y = self.up(torch.cat([F.relu(gated), gated + x], 1))
        y = F.avg_pool2d(F.interpolate(F.pad(y, (1, 1, 1, 1)), scale_factor=2, mode="bilinear"), 3)
        features = self.last(F.adaptive_max_pool2d(y, 3)).mean((2, 3))
        return Pair(self.head(features) + self.shift, features[:, ::2] * torch.tensor([1.0, 2]))


class Branching(nn.Module):
    """Keeps its Python forward, which computes with a weight of its own."""

    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), linear(4, 16)
        self.matrix, self.gain = nn.Parameter(torch.randn(8, 16)), 0.5

    def forward(self, x):
        x = self.block(x if x.abs().sum() > 0 else x + 1)
        return F.linear(self.head(x.mean((2, 3))), self.matrix) * self.gain


class Speller(nn.Module):
    """A tied embedding, attention and a recurrent layer."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, 32), nn.Linear(32, 20)
        self.encode = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
        self.lstm = nn.LSTM(32, 16, batch_first=True, bidirectional=True)
        self.out.weight = self.embed.weight

    def forward(self, ids):
        return self.out(self.lstm(self.encode(self.embed(ids)))[0])


class NormFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.norm, self.last = conv(), norm(8), conv(8)

    def forward(self, x):
        return self.last(F.relu(self.norm(torch.cat([x, self.grow(x)], 1))))


def with_outliers():
    """Its channels differ so much that equalizing and smoothing both take place."""
    first, last = conv(), linear(256, 16)
    with torch.no_grad():
        for tensor in (first.weight, first.bias):
            tensor[1:] /= 50
    layers = [first, nn.ReLU(), conv(groups=4), nn.Flatten(), nn.LayerNorm(256), last]
    layers[2].weight.data[1:] *= 50
    layers[4].weight.data[::64] *= 50
    last.weight.data[:, ::64] /= 50
    return chain(*layers)


def uneven_block(activation=nn.SiLU):
    """An inverted residual's layers, with channels that differ by 100 times inside it."""
    sizes = torch.logspace(0, -2, 8)
    expand, depthwise, project = nn.Conv2d(4, 8, 1), conv(8, 8, groups=8), nn.Conv2d(8, 4, 1)
    expand.weight.data *= sizes.view(-1, 1, 1, 1)
    expand.bias.data *= sizes
    depthwise.weight.data /= sizes.view(-1, 1, 1, 1)
    excite = torchvision.ops.SqueezeExcitation(8, 4)
    return chain(expand, activation(), depthwise, activation(), excite, project)


def tokens(size=4):
    return torch.randint(20, (size, 6))


@dataclass
class Case:
    build: object
    data: object = batch
    options: dict = field(default_factory=dict)
    prepare: object = None

    def quantized(self, model=None):
        model, x = (model or self.build()).eval(), self.data(size=16)
        if self.prepare is None:
            return fxq.quantize(model, [x], **self.options)
        prepared = self.prepare(model, x)
        fxq.calibrate(prepared, [x])
        return fxq.convert_fx(prepared)


def _standalone(model, x):
    ports = {"input_quantized_idxs": [0], "output_quantized_idxs": [0]}
    custom = {"standalone_module_name": [("1", None, None, ports, None)]}
    return fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (x,), custom)


def _trained(model, x):
    return fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))


def _symmetric(model, x):
    return fxq.prepare_fx(model, {"": fxq.get_weight_only_qconfig(4, symmetric=True)}, (x,))


def _partly_float(model, x):
    return fxq.prepare_fx(model, fxq.get_default_qconfig_mapping().set_module_name("0", None), (x,))


CASES = {
    "static": Case(EveryOp),
    "norm_first": Case(NormFirst),
    "trained": Case(small_cnn, prepare=_trained),
    "partly_float": Case(small_cnn, prepare=_partly_float),
    "standalone": Case(lambda: chain(conv(), Block(), conv()), prepare=_standalone),
    "partly_traced": Case(Branching),
    "in_place": Case(small_cnn, options={"inplace": True}),
    "smoothed": Case(
        with_outliers, lambda size: batch(size=4 * size), {"qconfig_mapping": {"": PER_TENSOR}}
    ),
    "dynamic": Case(Speller, tokens, {"mode": "dynamic"}),
    "per_channel": Case(uneven_block),
    "gelu": Case(
        lambda: chain(linear(8, 32), nn.GELU(), linear(32, 8)), options={"mode": "dynamic"}
    ),
    "8_bits": Case(Speller, tokens, {"mode": "weight_only"}),
    "4_bits": Case(Speller, tokens, {"mode": "weight_only", "weight_bits": 4}),
    "4_bits_symmetric": Case(Speller, tokens, prepare=_symmetric),
}
