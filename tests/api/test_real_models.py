"""Unmodified models of other libraries, at small sizes."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
import transformers

import fxq
from helpers import assert_quantized_like, assert_same, ops_run_by, reloaded

pytestmark = pytest.mark.xdist_group("transformers")  # it takes long to import

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, **TOKENS}
DECODER = {**SIZES, "intermediate_size": 96, "num_key_value_heads": 2}
MODELS = {
    "GPT2LMHeadModel": SIZES,
    "LlamaForCausalLM": {**DECODER, "tie_word_embeddings": True},
    "FalconForCausalLM": SIZES,
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 2},
}
MODES = {
    "static": ({}, 22),
    "dynamic": ({"mode": "dynamic"}, 25),
    "8 bits": ({"mode": "weight_only"}, 30),
    "4 bits": ({"mode": "weight_only", "weight_bits": 4}, 12),
}


def built(name, **options):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**options)).eval()


def text(count, length):
    ids = torch.randint(3, 96, (count, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def quantized_form(model, **options):
    return fxq.quantize(model, [text(8, 12) for _ in range(4)], **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_language_models_generate(name, mode):
    model, (options, floor), prompt = built(name, **MODELS[name]), MODES[mode], text(3, 7)
    quantized = quantized_form(model, **options)
    assert type(quantized) is type(model) and quantized.config.vocab_size == 96
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert all(parameter.dim() == 1 for parameter in quantized.parameters())
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (quantized.lm_head.weight is quantized.get_input_embeddings().weight)

    def generate(prompt):
        lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
        return quantized.generate(
            **prompt, **lengths, output_logits=True, return_dict_in_generate=True
        )

    assert not ops_run_by(generate, prompt) & {"mm", "addmm", "_grouped_mm"}
    # Each step, with its cache, against the float model on the whole sequence.
    steps = generate(prompt)
    want = model(input_ids=steps.sequences).logits[:, 6:-1]
    assert_quantized_like(torch.stack(steps.logits, 1), want, floor)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_bfloat16_model_in_place(mode):
    model = built("LlamaForCausalLM", **MODELS["LlamaForCausalLM"]).bfloat16()
    (options, floor), prompt = MODES[mode], text(2, 9)
    want = model(**prompt)
    got = quantized_form(model, inplace=True, **options)(**prompt)
    assert type(got) is type(want)
    assert_quantized_like(got.logits, want.logits, floor)


@pytest.mark.parametrize("mode", MODES)
def test_threads_share_a_model_that_has_never_run(mode):
    shared = quantized_form(built("GPT2LMHeadModel", **SIZES), **MODES[mode][0])
    alone, prompts, interval = (
        copy.deepcopy(shared),
        [text(n, 9 - n) for n in range(1, 5)],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda p: [shared(**p).logits for _ in range(5)], prompts))
    finally:
        sys.setswitchinterval(interval)
    for prompt, repeats in zip(prompts, results, strict=True):
        assert_same(repeats, [alone(**prompt).logits] * 5)


def test_swin_at_another_size():
    model = torchvision.models.SwinTransformer([2, 2], 16, [2], [2], [2, 2], num_classes=8).eval()
    quantized, x = fxq.quantize(model, [torch.randn(8, 3, 8, 8)]), torch.randn(3, 3, 14, 10)
    assert_quantized_like(quantized(x), model(x))
    assert fxq.summary(quantized).int8_mac_fraction == 1
    # Its wrapped function has a namesake in torchvision's video models.
    assert_same(reloaded(quantized, model)(x), quantized(x))


def test_a_detector():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU())
    backbone.out_channels = 8
    detection = torchvision.models.detection
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"min_size": 32, "max_size": 48, "score_thresh": 0.0, "detections_per_img": 5}
    model = detection.RetinaNet(backbone, 3, anchor_generator=anchors, **options).eval()
    for layer in model.head.modules():  # or all scores would be alike
        getattr(layer, "reset_parameters", lambda: None)()
    quantized = fxq.quantize(model, [(list(torch.rand(4, 3, 32, 32)),)])
    scenes = [torch.rand(3, 40, 30), torch.rand(3, 20, 20)]
    for got, want in zip(quantized(scenes), model(scenes), strict=True):
        assert got.keys() == want.keys() and got["boxes"].shape == (5, 4)
        assert_quantized_like(got["scores"].logit(), want["scores"].logit())
    assert fxq.summary(quantized).int8_mac_fraction == 1


@pytest.mark.parametrize("name, mode", list(zip(MODELS, MODES, strict=True)))
def test_a_saved_language_model_loads_onto_the_meta_device(name, mode, tmp_path):
    quantized, prompt = quantized_form(built(name, **MODELS[name]), **MODES[mode][0]), text(2, 5)
    with torch.device("meta"):
        hollow = built(name, **MODELS[name])
    loaded = reloaded(quantized, hollow)
    assert_same(loaded(**prompt).logits, quantized(**prompt).logits)
    assert_same(*(model.generate(**prompt, max_new_tokens=3) for model in (loaded, quantized)))
    loaded.save_pretrained(tmp_path)
    assert_same(type(hollow).from_pretrained(tmp_path)(**prompt).logits, quantized(**prompt).logits)
