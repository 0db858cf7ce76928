"""peft's adapters: on a converted model, and trained through the rounding of the merged weight."""

import copy

import peft
import pytest
import torch
from torch import nn

import fxq
from checkpoints import TOKENS, built
from helpers import assert_same, batch, chain, conv, linear, norm, sqnr

IDS = TOKENS[0]["input_ids"]
GROUPS = {"": fxq.get_weight_only_qconfig(4, 32)}
DEFAULT = fxq.get_default_qat_qconfig_mapping()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def with_lora(model, targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def result(model, x):
    return getattr(y := model(x), "logits", y)


def trained(model, x, steps=2):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        (result(model, x) - 1).square().mean().backward()
        optimizer.step()
    return model.eval()


def image_net():
    return chain(conv(), norm(), nn.ReLU(), conv(), nn.Flatten(), linear(256), nn.ReLU(), linear())


def gradients(model):
    return {k: p.grad for k, p in model.named_parameters() if p.requires_grad}


def with_rounded_weights(model, quantized):
    model = copy.deepcopy(model)
    for path, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.weight.data = quantized.get_submodule(path).weight.clone()
    return model


@pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
@pytest.mark.parametrize(
    "options", [{"weight_bits": 4}, {"mode": "weight_only"}, {"mode": "dynamic"}]
)
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "up_proj", "lm_head"]])
def test_adapters_on_a_converted_model_get_floats_gradients(options, targets):
    quantized = fxq.quantize(model := built("Llama"), TOKENS, **options)
    pair, saved = (
        (with_lora(with_rounded_weights(model, quantized), targets), with_lora(quantized, targets)),
        [],
    )
    for each in pair:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: saved.append(t.shape) or t, lambda t: t
        ):
            saved.clear()
            result(each, IDS).square().mean().backward()
    wanted, got = map(gradients, pair)
    assert got.keys() == wanted.keys() and all(sqnr(got[k], wanted[k]) > 20 for k in got)
    assert not {(96, 64), (64, 96), (64, 64)} & set(saved)  # no float copy of a weight is kept


@pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("target", ["0", "3", "5"])
def test_an_adapter_attaches_to_any_layer_of_a_graph(mode, target):
    model, x = image_net().eval(), batch(size=16)
    pair = with_lora(fxq.quantize(model, [x], mode), [target]), with_lora(model, [target])
    for each in pair:
        each(x).square().mean().backward()
    got, wanted = map(gradients, pair)
    assert got.keys() == wanted.keys() and all(sqnr(got[k], wanted[k]) > 12 for k in got)


CASES = {
    "groups": (lambda: with_lora(built("Llama")), IDS, GROUPS),
    "tables": (
        lambda: with_lora(built("Llama"), ["embed_tokens"], modules_to_save=["lm_head"]),
        IDS,
        GROUPS,
    ),
    "static": (lambda: with_lora(built("Llama")), IDS, DEFAULT),
    "graph": (lambda: with_lora(image_net(), ["0", "5"]), batch(size=16), DEFAULT),
}


@pytest.mark.parametrize("name", CASES)
def test_adapters_train_through_the_rounding_and_convert_when_merged(name):
    make, x, mapping = CASES[name]
    model = make()
    prepared = trained(fxq.prepare_qat_fx(model, mapping, (x,)), x)
    assert gradients(prepared).keys() == gradients(model).keys()
    assert all(gradient.any() for gradient in gradients(prepared).values())
    with torch.no_grad():
        wanted = result(prepared, x)
        with prepared.disable_adapter():
            assert sqnr(result(prepared, x), wanted) < 30
        for each in (prepared, copy.deepcopy(prepared).merge_and_unload()):
            assert sqnr(result(fxq.convert_fx(each), x), wanted) > 50
        assert sqnr(result(prepared.unload(), x), wanted) < 30


@pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
@pytest.mark.parametrize("adapters_first", [True, False])
def test_an_adapters_checkpoint_has_every_range(adapters_first, tmp_path):
    def prepared():
        if adapters_first:
            return fxq.prepare_qat_fx(with_lora(built("Llama")), DEFAULT, (IDS,))
        return with_lora(fxq.prepare_qat_fx(built("Llama"), DEFAULT, (IDS,)))

    first, resumed = trained(prepared(), IDS), prepared().eval()
    first.save_pretrained(tmp_path)
    resumed.load_adapter(tmp_path, "default", is_trainable=True)
    assert_same(resumed.state_dict(), first.state_dict())
    assert_same(result(resumed.eval(), IDS), result(first, IDS))
    resumed.load_state_dict(first.state_dict())
    if not adapters_first:
        with pytest.raises(fxq.ConfigError, match="before prepare_qat_fx"):
            fxq.convert_fx(first)


@pytest.mark.filterwarnings("ignore:4-bit weights need")
def test_adapters_can_start_from_calibration():
    calibrated = fxq.quantize(
        built("Llama"), TOKENS, weight_bits=4, correct_bias=False, convert=False
    )
    wanted = fxq.convert_fx(calibrated)(IDS).logits
    adapted = peft.get_peft_model(calibrated, peft.LoraConfig(target_modules=["v_proj"]))
    prepared = fxq.prepare_qat_fx(adapted, {}, (IDS,))
    assert sqnr(result(prepared, IDS), wanted) > 60
    got = result(trained(prepared, IDS), IDS)
    assert sqnr(fxq.convert_fx(prepared)(IDS).logits, got) > 60


def test_dropout_that_cannot_apply_is_reported():
    with pytest.warns(fxq.FxqWarning, match="lora_dropout"):
        fxq.prepare_qat_fx(with_lora(built("Llama"), lora_dropout=0.1), GROUPS, (IDS,))


def test_a_later_adapter_on_another_layer_is_not_merged_unawares():
    prepared = fxq.prepare_qat_fx(with_lora(built("Llama"), ["q_proj"]), GROUPS, (IDS,))
    prepared.add_adapter("later", peft.LoraConfig(target_modules=["v_proj"]))
    with pytest.raises(fxq.ConfigError, match="before prepare_qat_fx"):
        fxq.convert_fx(prepared)


def test_adapters_that_cannot_be_merged_in_training_are_reported():
    with pytest.warns(fxq.FxqWarning, match="q_proj' is not plain LoRA"):
        fxq.prepare_qat_fx(with_lora(built("Llama"), use_dora=True), GROUPS, (IDS,))
