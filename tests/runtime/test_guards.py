"""Changes to a model after it has been quantized are followed or refused, and never ignored."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fxq
from helpers import (
    VECTOR,
    assert_quantized_like,
    batch,
    chain,
    checked,
    conv,
    in_python,
    linear,
    module,
    norm,
    ops_run_by,
    own_class,
    sqnr,
)


class Block(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.gain = chain(conv(), norm(), nn.ReLU(), conv(bias=False)), 1.0

    def forward(self, x):
        return self.body(x) * self.gain + self.offset

    def features(self, x):
        return self.body(x)


def flipping_parent():
    def forward(self, x):
        if len(x) > 4:
            return self.block(x)
        self.block.gain = -3.0
        y, self.block.gain = self.block(x), 1.0
        return y

    return module(forward, block=Block())


def test_a_setting_that_python_changes_on_another_branch():
    model = flipping_parent()
    quantized, x = checked(model), batch(size=2)
    with pytest.warns(fxq.FxqWarning, match="'block' has a new 'gain'"):
        assert_quantized_like(quantized(x), model(x))
    x = batch()
    assert_quantized_like(quantized(x), model(x))
    assert "convolution" not in ops_run_by(quantized, x)


def seeded(make):
    torch.manual_seed(1)
    return make()


CHANGES = {
    "'gain'": lambda m: setattr(m, "gain", torch.full((8,), 2.0)),
    "'offset'": lambda m: setattr(m, "offset", 1.0),
    "'stride'": lambda m: setattr(m.body[3], "stride", (2, 2)),
    "values": lambda m: m.body[1].weight.data.mul_(2),
    "is in another mode": lambda m: m.body[1].train(),
    "'2'": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "other items": lambda m: m.body.append(nn.Sigmoid()),
    "'weight'": lambda m: setattr(m.body[3], "weight", seeded(conv).weight),
    "'bias'": lambda m: setattr(m.body[3], "bias", seeded(conv).bias),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("has_its_shortcut", [False, True])
@pytest.mark.parametrize("kind", [own_class, lambda model: model], ids=["installed", "whole"])
def test_python_takes_over_from_a_graph_that_is_out_of_date(name, copied, has_its_shortcut, kind):
    model, x = kind(Block().eval()), batch()
    quantized = copied(fxq.quantize(model, [x]))
    assert "convolution" not in ops_run_by(quantized.train().eval().float(), x)
    if has_its_shortcut:
        quantized(x)
    CHANGES[name](model), CHANGES[name](quantized)
    with pytest.warns(fxq.FxqWarning, match=name):
        assert_quantized_like(quantized(x), model(x))
    with pytest.raises(fxq.ConfigError, match=f"{name}.* since it was quantized"):
        torch.jit.script(quantized)


WRITES = [
    lambda t: t.zero_(),
    lambda t: t.data.mul_(2),
    lambda t: t.data[0].zero_(),
    lambda t: t.detach().view(-1).copy_(1),
    lambda t: t.__setitem__(0, 1),
    lambda t: t[:2].__iadd__(1),
    lambda t: setattr(t, "data", torch.zeros(t.shape)),
    lambda t: torch.ones(t.shape, out=t),
    nn.init.normal_,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_write_that_would_be_lost_raises(write, name):
    model = own_class(chain(linear()))
    tensor = getattr(fxq.quantize(model, [batch(VECTOR)])[0], name)
    with pytest.raises(fxq.InputError, match="read-only"):
        write(tensor)
    with torch.inference_mode():
        own = tensor.data[1:].clone().mul_(2)
    assert type(own) is torch.Tensor and sqnr(own, getattr(model[0], name)[1:] * 2) > 35


@pytest.mark.parametrize("layer", [nn.GRU(16, 16), nn.Linear(16, 16, bias=False)])
def test_parameters_still_tell_the_dtype(layer):
    def forward(self, x):
        return self.layer(x.to(next(self.layer.parameters())))[0]

    model, x = in_python(module(forward, layer=layer)), batch(VECTOR)
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x))
    assert quantized.bfloat16()(x).dtype == torch.bfloat16


def test_a_plain_graph_refuses_what_it_could_not_follow():
    quantized = fxq.quantize(fxq.fuse_fx(Block()), [batch()])
    edits = [
        lambda: quantized.body(batch()),
        lambda: quantized.body.register_forward_hook(print),
        lambda: setattr(quantized.body, "3", nn.Identity()),
        lambda: setattr(quantized, "body", nn.Identity()),
        lambda: setattr(quantized, "gain", 2.0),
    ]
    for edit in edits:
        with pytest.raises(fxq.InputError, match="is part of.*Do that to the float model"):
            edit()
