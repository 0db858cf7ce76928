"""Random graphs of the supported ops, with shared modules, views and in-place ops."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import assert_same, batch, conv, norm, sqnr

# Each keeps the shape [N, 4, 8, 8], and takes the model and two earlier values.
STEPS = [
    lambda m, a, b: m.convs[0](a),
    lambda m, a, b: m.convs[1](a) + b,
    lambda m, a, b: m.norm(m.convs[0](a)).relu(),
    lambda m, a, b: F.relu6(m.norm(m.convs[2](a)).add_(b)),
    lambda m, a, b: m.fc(a),
    lambda m, a, b: m.up(F.avg_pool2d(a, 2)),
    lambda m, a, b: m.merge(torch.cat([a, b], 1)),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda m, a, b: F.interpolate(a[:, :, ::2, ::2], scale_factor=2),
    lambda m, a, b: F.interpolate(a[:, :, 1:], size=b.shape[2:], mode="bilinear"),
    lambda m, a, b: F.silu(a),
    lambda m, a, b: a * a.sigmoid() + 0.5,
    lambda m, a, b: a.transpose(2, 3),
    lambda m, a, b: a.flatten(2).reshape(-1, 4, 8, 8),
    lambda m, a, b: F.pad(a, (1, -1)),
    lambda m, a, b: m.dropout(a),
    lambda m, a, b: a.sin(),
    lambda m, a, b: m.branch(a),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: F.hardswish(a, inplace=True),
    lambda m, a, b: a.add_(m.convs[1](b)),
    lambda m, a, b: (a[:, :2].mul_(-1), b)[1],
]


class Branch(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        return self.shared(x) if x.size(0) > 0 else x


class RandomGraph(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.convs = nn.ModuleList([conv(), conv(groups=4), conv(dilation=2, padding=2)])
        self.norm, self.fc, self.merge = norm(), nn.Linear(8, 8), conv(8)
        self.up, self.dropout, self.branch = (
            nn.ConvTranspose2d(4, 4, 2, 2),
            nn.Dropout(0.1),
            Branch(self.convs[2]),
        )
        self.head = conv()
        self.steps = [
            (rng.randrange(len(STEPS)), max(0, i - rng.choice([0, 0, 0, 1, 2])), rng.randint(0, i))
            for i in range(rng.randint(3, 12))
        ]
        self.also_returned = rng.randint(0, len(self.steps))

    def forward(self, x):
        values = [self.convs[0](x)]
        for step, a, b in self.steps:
            values.append(STEPS[step](self, values[a], values[b]))
        return torch.cat([self.head(values[-1]), values[self.also_returned]], 1)


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.slow
def test_every_engine_equals_debug_and_is_close_to_float(seed):
    torch.manual_seed(seed)
    model, x, training = RandomGraph(random.Random(seed)).eval(), batch(size=16), seed % 3 == 0
    prepare = fxq.prepare_qat_fx if training else fxq.prepare_fx
    with torch.no_grad():
        prepared = prepare(model, fxq.get_default_qconfig_mapping(), (x[:2],))
        for part in prepared.modules():
            part.training = training and not isinstance(part, nn.BatchNorm2d | nn.Dropout)
        assert sqnr(prepared(x), model(x)) > (20 if training else 100)
        defined = fxq.convert_fx(prepared, debug=True)(x[:5])
        assert 20 < sqnr(defined, model(x[:5])) < 90
        assert 20 < sqnr(fxq.convert_to_reference_fx(prepared)(x), model(x)) < 90
        for engine in fxq.engines():
            assert_same(fxq.convert_fx(prepared, engine=engine)(x[:5]), defined)
    assert fxq.summary(prepared).int8_mac_fraction == 1
