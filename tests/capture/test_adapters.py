import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import fxq
from fxq.nn.attention import Attention
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    called,
    chain,
    checked,
    float_weights,
    in_python,
    linear,
    module,
    prepare,
    seeds,
    sqnr,
)

SEQUENCE = (6, 16)


@given(seeds(), st.data())
def test_attention_computes_what_torchs_does(seed, data):
    def flags(names):
        return {name: data.draw(st.booleans(), name) for name in names.split()}

    sizes = data.draw(st.sampled_from([{}, {"kdim": 5, "vdim": 7}]))
    layer = nn.MultiheadAttention(
        8, 2, 0.5, **flags("bias add_bias_kv add_zero_attn batch_first"), **sizes
    )
    for parameter in layer.eval().parameters():
        nn.init.normal_(parameter, std=0.4)
    count, options = (
        data.draw(st.sampled_from([(), (3,)])),
        flags("need_weights average_attn_weights"),
    )

    def sequence(length, width):
        x = torch.randn(*count, length, width)
        return x if layer.batch_first or not count else x.transpose(0, 1)

    is_bool = data.draw(st.booleans())

    def mask(*shape):
        return (torch.rand(shape) < 0.4) & (torch.arange(5) > 0) if is_bool else torch.randn(shape)

    shapes = [None, (4, 5), (2 * (count or (1,))[0], 4, 5), "causal"]
    if (shape := data.draw(st.sampled_from(shapes))) == "causal":
        is_bool = True
        options |= {"attn_mask": torch.ones(4, 5).triu(1).bool(), "is_causal": True}
    elif shape:
        options["attn_mask"] = mask(*shape)
    if data.draw(st.booleans()):
        options["key_padding_mask"] = mask(*count, 5)
    inputs = sequence(4, 8), sequence(5, layer.kdim), sequence(5, layer.vdim)
    adapted = Attention(layer)
    torch.testing.assert_close(adapted(*inputs, **options), layer(*inputs, **options))
    packed = ((m.in_proj_weight, m.in_proj_bias) for m in (adapted, layer))
    assert_same(*([t if t is None else t.clone() for t in pair] for pair in packed))


def attending(**options):
    def forward(self, x):
        return self.attention(x, x, x)[0] + x

    return module(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True, **options))


def test_self_attention_joins_the_graph_and_quantizes_its_input_once():
    quantized, x = checked(attending(), SEQUENCE), batch((9, 16), 3)
    assert [called(quantized).count(name) for name in ("Int8Linear", "Quantize")] == [4, 2]
    assert fxq.summary(quantized).int8_mac_fraction == 1 and not float_weights(quantized)
    assert_same(torch.jit.script(quantized)(x), quantized(x))


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_stock_transformer_runs_all_its_weights_in_int8(mode, norm_first):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True, norm_first=norm_first).eval()

    def arguments(size, length):
        padding = torch.arange(length) >= torch.randint(2, length + 1, (size, 1))
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        masks["tgt_mask"] = model.generate_square_subsequent_mask(length - 1)
        return {"src": batch((length, 16), size), "tgt": batch((length - 1, 16), size), **masks}

    quantized, call = fxq.quantize(model, [arguments(64, 6)], mode), arguments(3, 9)
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert not [p for p in quantized.parameters() if p.dim() > 1]
    with torch.no_grad():
        assert_quantized_like(pickle.loads(pickle.dumps(quantized))(**call), model(**call))


def test_attention_trains_with_its_dropout_and_frozen_weights():
    model, x = attending(dropout=0.5), batch(SEQUENCE, 32)
    model.attention.in_proj_bias.requires_grad_(False)
    prepared = fxq.prepare_qat_fx(model.train(), fxq.get_default_qat_qconfig_mapping(), (x,))
    assert sqnr(prepared(x), prepared(x)) < 25
    prepared(x).sum().backward()
    frozen = {name for name, parameter in prepared.named_parameters() if parameter.grad is None}
    assert frozen == {"attention.in_proj_bias"}
    assert_quantized_like(fxq.convert_fx(prepared)(x), model.eval()(x))


@pytest.mark.parametrize(
    "mapping, custom, fraction",
    [
        (fxq.QConfigMapping().set_object_type(nn.MultiheadAttention, None), None, 0),
        (fxq.QConfigMapping().set_module_name("attention.v_proj", None), None, 0.75),
        (fxq.QConfigMapping(), {"non_traceable_module_class": [nn.MultiheadAttention]}, 0),
    ],
)
def test_rules_reach_an_adapted_layer(mapping, custom, fraction):
    mapping.set_global(fxq.default_qconfig)
    prepared = prepare(attending(), SEQUENCE, mapping, prepare_custom_config=custom)
    assert fxq.summary(prepared).int8_mac_fraction == fraction


@pytest.mark.parametrize("change", ["tie", "prune"])
def test_training_leaves_attention_alone_where_splitting_would_change_it(change):
    model = attending()
    if change == "tie":
        model.twin = nn.MultiheadAttention(16, 2)
        model.twin.in_proj_weight = model.attention.in_proj_weight
    else:
        prune.l1_unstructured(model.attention, "in_proj_weight", 0.5)
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (batch(SEQUENCE),))
    assert type(prepared.attention) is nn.MultiheadAttention


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(16, 16) / 4)

    def forward(self, x):
        return torch.einsum("...i,io->...o", x, self.kernel)


class Doubled(Dense):
    def forward(self, x):
        return 2 * super().forward(x)


def as_linear(layer):
    adapted = nn.Linear(16, 16, bias=False)
    adapted.weight = nn.Parameter(layer.kernel.T)
    return adapted


@pytest.fixture
def register():
    yield lambda adapter: fxq.register_adapter(Dense, adapter)
    fxq.register_adapter(Dense, None)


def test_a_users_adapter_keeps_sharing_hooks_and_subclasses(register):
    shared, hooked = Dense(), Dense()
    hooked.register_forward_hook(lambda layer, args, y: -y)
    model = chain(shared, nn.Tanh(), shared, hooked, Doubled(), linear())
    with pytest.warns(fxq.FxqWarning, match="Only 20%"):
        assert called(checked(model, VECTOR)).count("Int8Linear") == 1
    register(as_linear)
    quantized = checked(model, VECTOR)
    assert [name for name, p in quantized.named_parameters() if p.dim() > 1] == ["4.kernel"]
    assert type(model[0]) is Dense


@pytest.mark.parametrize(
    "adapter, message",
    [
        (lambda layer: linear(), "adapter of '0', a Dense, gave a module with other results"),
        (lambda layer: linear(3), "cannot take its call"),
        (lambda layer: layer.kernel, "must be an nn.Module"),
    ],
)
def test_a_wrong_adapter_is_an_error(register, adapter, message):
    register(adapter)
    with pytest.raises(fxq.FxqError, match=message):
        prepare(chain(Dense()), VECTOR)


def test_registering_checks_its_arguments():
    with pytest.raises(fxq.ConfigError, match="subclass of nn.Module"):
        fxq.register_adapter(Dense(), as_linear)
    with pytest.raises(fxq.ConfigError, match="function from a layer"):
        fxq.register_adapter(Dense, "linear")


def test_subclasses_of_attention_keep_their_children_and_their_call():
    class WithChild(nn.MultiheadAttention):
        def __init__(self):
            super().__init__(16, 2, kdim=8, vdim=8)
            self.after = nn.Tanh()

    class Negated(nn.MultiheadAttention):
        def __call__(self, *args):
            return -super().__call__(*args)[0]

    def forward(self, x):
        return self.a.after(self.a(self.b(x, x, x), x[..., :8], x[..., 8:])[0])

    model, x = in_python(module(forward, a=WithChild(), b=Negated(16, 2))), batch((5, 16))
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x))
    assert_quantized_like(quantized.a.k_proj_weight, model.a.k_proj_weight)
