import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao

import fxq
from helpers import (
    assert_quantized_like,
    assert_same,
    chain,
    float_weights,
    in_python,
    module,
    own_class,
    sqnr,
)

MODES = pytest.mark.parametrize(
    "options",
    [{"mode": mode} for mode in ("static", "dynamic", "weight_only")]
    + [{"mode": "weight_only", "weight_bits": 4}],
    ids=lambda options: "-".join(map(str, options.values())),
)
FORMS = pytest.mark.parametrize("keep", [lambda model: model, own_class, in_python])


def ids(*shape):
    return torch.randint(50, shape or (6, 9))


def floor(options):
    return 14 if "weight_bits" in options else 30


def stored(model):
    """The distinct matrices of a model."""
    return list({t.data_ptr(): t for t in model.state_dict().values() if t.numel() > 500}.values())


def language_model(forward=lambda self, x: self.head(self.words(x).tanh())):
    model = module(forward, words=nn.Embedding(50, 64), head=nn.Linear(64, 50, bias=False))
    model.head.weight = model.words.weight
    return model


@MODES
@FORMS
def test_each_row_has_its_own_scale(options, keep):
    model = keep(chain(nn.Embedding(50, 64, padding_idx=2)))
    model[0].weight.data *= 10.0 ** torch.randint(-4, 4, (50, 1))
    quantized, x = fxq.quantize(model, [ids()], **options), torch.arange(50).int()
    got, want = quantized(x), model(x)
    assert not got[2].any() and all(sqnr(got[i], want[i]) > floor(options) for i in x if i != 2)
    assert [t.element_size() for t in stored(quantized)] == [1]
    assert quantized[0].num_embeddings == 50 and quantized[0].padding_idx == 2
    assert_same(quantized[0].weight[x], got)
    assert keep is in_python or torch.equal(torch.jit.script(quantized)(x), got)
    assert quantized(ids(0, 3)).shape == (0, 3, 64) and quantized(torch.tensor(1)).shape == (64,)
    for wrong in (-1, 50):
        with pytest.raises(IndexError):
            quantized(torch.tensor([wrong]))


@MODES
@FORMS
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.head(self.words(x).tanh()),
        lambda self, x: self.words(x).tanh() @ self.words.weight.T,
        lambda self, x: F.linear(F.embedding(x, self.head.weight).tanh(), self.head.weight),
    ],
    ids=["layers", "product", "functions"],
)
def test_tied_weights_are_stored_once(options, keep, forward):
    model, x = keep(language_model(forward)), ids()
    quantized = copy.deepcopy(fxq.quantize(model, [x], **options))
    assert_quantized_like(quantized(x), model(x), floor(options))
    assert [t.element_size() for t in stored(quantized)] == [1]
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert (
        isinstance(quantized, torch.fx.GraphModule)
        or quantized.head.weight is quantized.words.weight
    )


@pytest.mark.parametrize(
    "model, rules, reason",
    [
        (language_model(), [("head", None)], "it is tied to a layer in float"),
        (language_model(), [("words", None)], "its qconfig is None"),
        (
            language_model(lambda self, x: self.head(self.words(x) + self.words.weight[:9])),
            [],
            "other code computes with its weight",
        ),
    ],
)
def test_what_keeps_an_embedding_in_float(model, rules, reason):
    mapping = {"": fxq.default_dynamic_qconfig, "module_name": rules}
    model, x = chain(model, nn.Linear(50, 64)), ids()
    mapping["module_name"] = [(f"0.{name}", qconfig) for name, qconfig in rules]
    quantized = fxq.convert_fx(fxq.prepare_fx(model, mapping, (x,)))
    assert reason in str(fxq.summary(quantized)).splitlines()[1]
    assert_same(quantized[0].words(x), model[0].words(x))
    assert_quantized_like(quantized(x), model(x))


def test_max_norm_keeps_its_meaning():
    model, x = chain(nn.Embedding(50, 64, max_norm=1), nn.Linear(64, 8)), ids()
    quantized = fxq.quantize(model, [x], "dynamic")
    assert_quantized_like(quantized(x), model(x))
    assert "Embedding" in str(fxq.summary(quantized)).splitlines()[1]


class Positions(nn.Embedding):
    def forward(self, x, offset=2):
        return super().forward(torch.arange(x.size(1)) + offset) * 3


@FORMS
def test_a_subclass_keeps_its_forward(keep):
    model, x = keep(chain(Positions(50, 64))), ids()
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(ids(2, 4)), model(ids(2, 4)), 35)
    assert not float_weights(quantized)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 3, 49])
def test_bags(mode, padding):
    bags = nn.EmbeddingBag(50, 64, mode=mode, padding_idx=padding)
    bags.weight.data += 1
    model = module(lambda self, *args: self.bags(*args), bags=bags)
    arguments = (ids(40) % 9, torch.tensor([0, 5, 5, 30]), *[torch.rand(40)][: mode == "sum"])
    quantized = fxq.quantize(model, [arguments], forward=lambda model, batch: model(*batch))
    assert_quantized_like(quantized(*arguments), model(*arguments), 35)
    assert not float_weights(quantized)


@pytest.mark.parametrize(
    "qconfig, bits",
    [(ao.float_qparams_weight_only_qconfig, 8), (ao.float_qparams_weight_only_qconfig_4bit, 4)],
)
def test_torch_aos_embedding_qconfigs(qconfig, bits):
    model, x = chain(nn.Embedding(50, 64)), ids()
    mapping = ao.QConfigMapping().set_object_type(nn.Embedding, qconfig)
    quantized = fxq.convert_fx(fxq.prepare_fx(model, mapping, (x,)))
    assert f"int{bits} weight-only" in str(fxq.summary(quantized))
    assert_quantized_like(quantized(x), model(x), 18)


def test_training_rounds_it_as_convert_does():
    model, x = language_model(), ids()
    trained = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    trained.train()(x).sum().backward()
    quantized = fxq.convert_fx(trained)
    assert sqnr(trained.words(x), quantized.words(x)) > 100 > sqnr(trained.words(x), model.words(x))
    assert "int8 weight-only" in str(fxq.summary(quantized)).splitlines()[1]
    assert_quantized_like(quantized(x), model(x))


def test_a_reference_model_keeps_it_in_float():
    model, x = language_model(), ids()
    result = fxq.convert_to_reference_fx(
        fxq.prepare_fx(model, {"": fxq.default_dynamic_qconfig}, (x,))
    )
    assert_same(result.words(x), model.words(x))
    assert " float " in str(fxq.summary(result)).splitlines()[1]
    assert_quantized_like(result(x), model(x))
