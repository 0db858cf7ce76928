from dataclasses import dataclass

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import fxq
from helpers import batch, called, chain, checked, conv, module, norm, sqnr


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("affine, bias", [(True, False), (False, True)])
def test_norms_fold_into_convs(rank, affine, bias):
    bn = getattr(nn, f"BatchNorm{rank}d")(6, affine=affine)
    model = nn.Sequential(getattr(nn, f"Conv{rank}d")(4, 6, 3, groups=2, bias=bias), bn, nn.ReLU())
    x = batch((4, *[6] * rank))
    model(x * 3 + 1)
    fused = fxq.fuse_fx(model)
    assert called(fused) == [f"Conv{rank}d", "ReLU"] and model.training
    assert sqnr(fused(x), model.eval()(x)) > 100
    assert set(fused.state_dict()) == {"0.weight", "0.bias"}


def test_a_norm_that_includes_its_activation_is_split():
    model = chain(conv(), norm(cls=BatchNormAct2d))
    assert "batch_norm" not in called(fxq.fuse_fx(model))
    assert called(checked(model)) == ["Quantize", "Int8Conv"]


def test_a_norm_on_batch_statistics_is_left_alone():
    model = chain(conv(), nn.BatchNorm2d(4, track_running_stats=False))
    assert called(fxq.fuse_fx(model)) == ["Conv2d", "BatchNorm2d"]
    assert called(checked(model)) == ["Quantize", "Int8Conv", "BatchNorm2d"]


def test_children_of_an_untraced_root_are_fused():
    def forward(self, x):
        return self.body(x) if len(x) > 2 else self.body[0](x)

    model = module(forward, body=chain(conv(), norm()))
    fused, x = fxq.fuse_fx(model), batch()
    with torch.profiler.profile() as profile:
        assert sqnr(fused(x), model.body[1](model.body[0](x))) > 100
    assert sum(event.name == "aten::batch_norm" for event in profile.events()) == 1
    assert torch.equal(fused(x[:1]), model(x[:1]))
    assert fxq.summary(checked(fused)).int8_mac_fraction == 1


@dataclass
class Doubled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value * 2


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, n: y * n if y.device.type == "cpu" else -y,
        lambda y, n: y * n if isinstance(n, float) else -y,
        lambda y, n: y * n,
        lambda y, n: Doubled(y),
    ],
)
def test_what_only_an_example_could_show_is_not_guessed(finish):
    model, x = (
        module(lambda self, x, n: finish(self.body(x), n), body=chain(conv(), norm())),
        batch(),
    )
    got, want = (getattr(y, "value", y) for y in (fxq.fuse_fx(model)(x, 3.0), model(x, 3.0)))
    assert sqnr(got, want) > 100


def test_a_child_may_have_a_name_that_graphs_use():
    model, x = module(lambda self, x: self.graph(x), graph=chain(conv(), norm())), batch()
    assert sqnr(fxq.fuse_fx(model)(x), model(x)) > 100
    checked(model)
