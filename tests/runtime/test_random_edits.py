"""Random edits, made to a float model and to its quantized form alike, leave the two close."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fxq
from helpers import batch, conv, norm, reloaded, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Tanh, lambda: nn.ReLU(inplace=True)]


class Block(nn.Module):
    def __init__(self, chance, depth):
        super().__init__()
        self.body = nn.Sequential(*(part(chance, depth) for _ in range(chance.randint(1, 2))))
        self.act, self.gain = chance.choice(ACTIVATIONS)(), chance.choice([1.0, 0.5])
        self.skips, self.function = chance.random() < 0.5, chance.choice([F.relu, torch.tanh])

    def forward(self, x):
        y = self.body(x) if self.gain == 1 else self.function(self.body(x)) * self.gain
        return self.act(y + x if self.skips else y)


def part(chance, depth):
    if depth and chance.random() < 0.6:
        return Block(chance, depth - 1)
    extras = [norm(), chance.choice(ACTIVATIONS)(), nn.Dropout(0.2), nn.AvgPool2d(3, 1, 1)]
    layer = conv(groups=chance.choice([1, 1, 4]), bias=chance.random() < 0.5)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, *(extra for extra in extras if chance.random() < 0.5))


def edit_for(chance, model):
    """A function that makes one edit to any model of this shape."""
    path, found = chance.choice([pair for pair in model.named_modules() if pair[0]])
    parent, _, name = path.rpartition(".")
    at, up = (lambda m: m.get_submodule(path)), (lambda m: m.get_submodule(parent))
    new = chance.choice([nn.Identity(), nn.Tanh(), conv(), norm().eval()])
    edits = [
        lambda m: at(m).register_forward_hook(lambda _, args, y: y.flip(-1)),
        lambda m: at(m).register_forward_hook(lambda _, args, y: y * -3),
        lambda m: at(m).register_forward_pre_hook(lambda _, args: args[0].roll(1, 2)),
        lambda m: setattr(up(m), name, copy.deepcopy(new)),
        lambda m: setattr(up(m), name, checkpoint_wrapper(at(m))),
        lambda m: setattr(up(m), name, nn.Sequential(at(m), nn.Tanh())),
        lambda m: setattr(at(m), "forward", lambda x: -x),
        lambda m: at(m).train(),
    ]
    own = {
        Block: [
            lambda m: setattr(at(m), "gain", -2.0),
            lambda m: setattr(at(m), "skips", not at(m).skips),
            lambda m: setattr(at(m), "function", torch.sin),
        ],
        nn.Sequential: [lambda m: at(m).append(nn.Tanh()), lambda m: at(m).pop(-1)],
        nn.Conv2d: [
            lambda m: at(m).weight.data.neg_(),
            lambda m: setattr(at(m), "weight", nn.Parameter(at(m).weight.detach().flip(0))),
            lambda m: setattr(at(m), "bias", nn.Parameter(torch.ones(4))),
            lambda m: vars(at(m)).update(dilation=(2, 2), padding=(2, 2)),
        ],
        nn.BatchNorm2d: [
            lambda m: at(m).weight.data.neg_(),
            lambda m: at(m).running_mean.add_(1),
            lambda m: setattr(at(m), "eps", 1.0),
        ],
    }.get(type(found), [])
    return chance.choice(own if own and chance.random() < 0.6 else edits)


def result_for(stage, model, data):
    if stage in ("static", "loaded"):
        quantized = fxq.quantize(model, [data], "static")
        return quantized if stage == "static" else reloaded(quantized, model)
    prepare = fxq.prepare_qat_fx if stage == "training" else fxq.prepare_fx
    qconfig = fxq.get_default_qat_qconfig() if stage == "training" else fxq.default_qconfig
    prepared = prepare(model, {"": qconfig}, (data,))
    # Training clips to its ranges, which follow an edit only slowly.
    return prepared.apply(fxq.disable_fake_quant)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FXQ_SEEDS", 48))))
def test_the_outputs_stay_close_or_the_edit_raises(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*(part(chance, 2) for _ in range(3))).eval()
    stage, x = ["static", "loaded", "calibrating", "training"][seed % 4], batch(size=16)
    result = result_for(stage, model, batch(size=128))
    with torch.no_grad():
        floor = min(sqnr(result(x), model(x)) - 12, 15) if seed % 4 < 2 else 80
        for _ in range(3):
            edit = edit_for(chance, model)
            try:
                edit(result)
            except fxq.InputError as error:
                assert "read-only" in str(error)
                continue
            except IndexError:  # nothing is left to pop
                continue
            edit(model)
            torch.manual_seed(0)
            want = model(x.clone())
            torch.manual_seed(0)
            assert torch.equal(got := result(x.clone()), want) or sqnr(got, want) > floor
