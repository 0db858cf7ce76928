import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    checked,
    conv,
    linear,
    module,
    norm,
    own_class,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def everything(self, x, weight, mask=None, flip=False, unused=None):
    assert x.dim() == 4 and x.dtype == torch.float32
    h = self.stem(x.flip(1) if flip else x)
    a, b = h.chunk(2, 1)
    h = torch.cat([F.gelu(b), F.max_pool2d(a, 3, 1, 1).relu()], 1)
    h = h * F.adaptive_avg_pool2d(h, 1).sigmoid() + F.adaptive_max_pool2d(h, 1)
    h = self.up(F.avg_pool2d(F.pad(h, (1, 1, 1, 1)), 2), output_size=(10, 10))
    h = F.conv2d(F.interpolate(h, size=x.shape[2:], mode="bilinear"), weight)
    return self.dynamic(self.fc(h.mean((2, 3)))) * mask


def prepared_with(mapping):
    stem = chain(conv(padding_mode="reflect"), norm(), nn.ReLU())
    model = module(
        everything, stem=stem, up=nn.ConvTranspose2d(4, 4, 3, 2, 1), fc=linear(4), dynamic=linear()
    )
    example = (batch(), torch.randn(4, 4, 3, 3), torch.ones(16), True)
    prepared = fxq.prepare_fx(model, mapping, example)
    prepared(*example)
    return prepared, (batch(size=3), *example[1:])


MIXED = {"": fxq.default_qconfig, "module_name": [("dynamic", fxq.default_dynamic_qconfig)]}


@pytest.mark.parametrize(
    "mapping, finish",
    [
        ({}, lambda model: model),
        (MIXED, fxq.convert_fx),
        (MIXED, lambda model: fxq.convert_fx(model, debug=True)),
    ],
    ids=["float", "converted", "debug"],
)
def test_scripted_models_give_identical_results(mapping, finish):
    prepared, arguments = prepared_with(mapping)
    model, file = finish(prepared), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(3):  # TorchScript optimises after its first runs
        assert_same(scripted(*arguments), model(*arguments))
    with pytest.raises(torch.jit.Error, match="Argument 'flip' must be True"):
        scripted(*arguments[:3], False)
    with pytest.raises(torch.jit.Error, match="Argument 'mask' must be a tensor"):
        scripted(*arguments[:2], None, True)


def test_fused_and_reference_models_script_too():
    model, x = (
        chain(conv(), norm(), nn.ReLU(), nn.Flatten(), linear(256), norm(16, nn.BatchNorm1d)),
        batch(),
    )
    prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (x,))
    prepared(x)
    for result in (fxq.fuse_fx(model), fxq.convert_to_reference_fx(prepared)):
        assert_same(torch.jit.script(result)(x), result(x))


class Checks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = chain(conv(), norm(), nn.ReLU()), conv()

    def forward(self, x):
        if x.size(1) != 4:
            raise ValueError("four channels")
        return self.head(self.body(x))


def reverses(self, x):
    h = torch.cat(self.conv(x).split(2, 1)[::-1], 1)
    return h.reshape(h.shape[::-1])


def convolves_by_its_input(self, x):
    weight = x[:4, :, :3, :2] / 4
    return F.conv2d(F.conv_transpose2d(x, weight), weight, padding="same")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "model",
    [
        Checks().eval(),
        chain(conv(), Checks()),
        module(reverses, conv=conv()),
        module(convolves_by_its_input),
    ],
)
def test_partly_traced_models_reversed_slices_and_live_weights(model):
    x, quantized = batch(), checked(model)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    for result in (quantized, fxq.fuse_fx(model)):
        assert_same(torch.jit.script(result)(x), result(x))


@pytest.mark.parametrize("keep", [lambda model: model, own_class])
@pytest.mark.parametrize("nested", [False, True])
def test_a_scripted_child_runs_as_it_is(keep, nested, tmp_path):
    def built():
        torch.manual_seed(0)
        inner = torch.jit.script(chain(nn.PReLU(), nn.Tanh()) if nested else nn.Tanh())
        return keep(chain(conv(), inner, conv()))

    model, x = built(), batch(size=32)
    quantized = fxq.quantize(model, [x], "static")
    assert_quantized_like(quantized(x), model(x))
    fxq.save(quantized, path := tmp_path / "model.safetensors")
    for twin in (quantized, copy.deepcopy(quantized), fxq.load(path, built())):
        assert_same(twin(x), quantized(x))
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared.train()(x).sum().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_quantized_like(fxq.convert_fx(prepared)(x), model(x))
