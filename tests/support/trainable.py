"""A small model that is prepared for training, and a repeatable way to train it."""

import torch
from torch import nn

import fxq
from helpers import batch, chain, conv, linear, module, norm

_LEARNED = fxq.LearnableFakeQuantize
QCONFIGS = {
    "default": fxq.get_default_qat_qconfig(),
    "learned": fxq.QConfig(
        _LEARNED.with_args(bits=5), _LEARNED.with_args(bits=4, qscheme="per_channel_symmetric")
    ),
    "per-tensor": fxq.QConfig(fxq.MinMaxObserver, fxq.FakeQuantize.with_args(bits=6)),
    "histogram": fxq.QConfig(fxq.HistogramObserver, fxq.HistogramObserver),
}


def residual_net():
    def forward(self, x):
        h = self.stem(x)
        return self.fc((self.bn(self.conv(h)) + h).relu().mean((2, 3)))

    stem = chain(conv(padding_mode="replicate"), norm(), nn.ReLU6())
    return module(forward, stem=stem, conv=conv(), bn=norm(), fc=linear(4))


def prepared_net(kind="default", seed=0, root="traced", device="cpu"):
    torch.manual_seed(seed)
    model = residual_net().train().to(device)
    if root == "python":
        model.generate = None
    return fxq.prepare_qat_fx(model, {"": QCONFIGS[kind]}, (batch().to(device),))


def train(model, steps, rate=0.02):
    """A step's number fixes its batch."""
    optimizer = torch.optim.SGD(model.train().parameters(), rate)
    for step in steps:
        torch.manual_seed(100 + step)
        x = batch(size=32).to(next(model.parameters()).device)
        (model(x) - 0.5).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def state_of(model):
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def ranges_of(model):
    return {name: value for name, value in state_of(model).items() if "post_process" in name}
