"""Both ways, against transformers with the format's own library."""

import json

import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM

import fxq
from checkpoints import TOKENS, built, saved
from helpers import sqnr

X = {"input_ids": torch.cat([batch["input_ids"] for batch in TOKENS])}
SCHEMES = {"W4A16": {"weight_bits": 4}, "W8A16": {"mode": "weight_only"}, "W8A8": {}}


def written(model, folder, **options):
    source, out = saved(model, folder / "source"), folder / str(len(list(folder.iterdir())))
    return out, fxq.quantize_pretrained(source, out, TOKENS, "cpu", "compressed-tensors", **options)


def tensors_of(folder):
    return {
        k: v
        for file in folder.glob("*.safetensors")
        for k, v in safetensors.torch.load_file(file).items()
    }


@torch.no_grad()
def by_the_library(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values())
    return model(**X).logits


@pytest.mark.parametrize(
    "name, scheme",
    [
        *(("Llama", scheme) for scheme in SCHEMES),
        ("Mixtral", "W4A16"),
        ("Qwen2Moe", "W8A16"),
        ("Gemma2", "W4A16"),
        ("Phi3", "W8A8"),
        ("GPTNeoX", "W8A8"),
        ("Mixtral", "W8A8"),  # which falls back to W8A16
    ],
)
def test_transformers_and_fxq_read_what_was_measured(name, scheme, tmp_path):
    model = built(name, pad_token_id=0)
    out, report = written(model, tmp_path, **SCHEMES[scheme])
    theirs, ours = by_the_library(out), fxq.load_pretrained(out)(**X).logits
    assert sqnr(ours, theirs) > (
        25 if scheme == "W8A8" else 60
    )  # where each rounds inputs its own way
    error = 10 ** (-sqnr(theirs, model(**X).logits) / 20)
    assert error == pytest.approx(report.output_error, rel=0.1)


@pytest.mark.parametrize(
    "name, changes", [("Llama", {"mlp_bias": True}), ("Gemma2", {}), ("OPT", {"ffn_dim": 96})]
)
def test_smoothing_is_folded_into_what_comes_before(name, changes, tmp_path):
    model = built(name, **changes)
    on, off = (
        written(model, tmp_path, mode="dynamic", smooth=smooth)[0] for smooth in (None, False)
    )
    want = model(**X).logits
    assert tensors_of(on).keys() == tensors_of(off).keys()
    assert sqnr(by_the_library(on), want) > sqnr(by_the_library(off), want) + 1


def test_the_layout_is_the_one_that_vllm_loads(tmp_path):
    """By `CompressedTensorsWNA16.create_weights`, in vLLM 0.36."""
    out, _ = written(built("Mixtral").bfloat16(), tmp_path, weight_bits=4)
    tensors, name = tensors_of(out), "model.layers.0.block_sparse_moe.experts.3.w2."
    assert {k.removeprefix(name): (v.dtype, *v.shape) for k, v in tensors.items() if name in k} == {
        "weight_packed": (torch.int32, 64, 96 // 8),
        "weight_scale": (torch.bfloat16, 64, 96 // 32),
        "weight_shape": (torch.int64, 2),
    }
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    assert config["format"] == "pack-quantized" and group["targets"] == ["Linear"]
    assert config["ignore"] == [
        "lm_head",
        *(f"model.layers.{i}.block_sparse_moe.gate" for i in (0, 1)),
    ]
    assert group["weights"]["symmetric"] and not group["weights"].get("actorder")


@pytest.mark.parametrize(
    "name, message", [("Llama4", "linear layers of its own"), ("GPT2LMHeadModel", "have none")]
)
def test_what_the_format_cannot_hold_is_refused(name, message, tmp_path):
    with pytest.raises(fxq.ConfigError, match=message):
        written(built(name), tmp_path)


def by_rounding(folder, weights):
    model = built("Llama")
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (m for m in model.modules() if hasattr(m, "quantization_scheme")):
        rows = layer.weight.view(*layer.weight_scale.shape, -1)
        scale, zero_point = calculate_qparams(
            rows.amin(-1), rows.amax(-1), layer.quantization_scheme.weights
        )
        layer.weight_scale.data, layer.weight_zero_point.data = scale.bfloat16().float(), zero_point
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel"},
    ],
)
@torch.no_grad()
def test_the_librarys_own_checkpoints_run_on_fxqs_kernels(weights, tmp_path):
    loaded = fxq.load_pretrained(by_rounding(tmp_path, weights))
    assert sqnr(loaded(**X).logits, by_the_library(tmp_path)) > 70
    assert len(fxq.layer_map(loaded)) == 14
    loaded.save_pretrained(tmp_path / "own")
    assert fxq.load_pretrained(tmp_path / "own")(**X).logits.equal(loaded(**X).logits)


@torch.no_grad()
def test_what_has_no_exact_counterpart_is_said(tmp_path):
    with pytest.warns(fxq.FxqWarning, match="rounded again"):
        loaded = fxq.load_pretrained(by_rounding(tmp_path / "a", {"num_bits": 8, "group_size": 32}))
    assert sqnr(loaded(**X).logits, by_the_library(tmp_path / "a")) > 30
    config = json.loads((path := tmp_path / "a" / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["type"] = "float"
    path.write_text(json.dumps(config))
    with pytest.raises(fxq.FileError, match="FP8"):
        fxq.load_pretrained(tmp_path / "a")
    with pytest.raises(fxq.FileError, match="not quantized"):
        fxq.load_pretrained(saved(built("Llama"), tmp_path / "float"))
