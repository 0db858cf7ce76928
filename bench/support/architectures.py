"""Third-party architectures at small sizes, with random weights and inputs to match."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

Inputs = Callable[[int, int], Any]  # from a batch size and a size to a batch
_WORDS = 300


@dataclass(frozen=True)
class Architecture:
    library: str
    name: str
    build: Callable[[], nn.Module]
    inputs: Inputs
    sizes: tuple[int, int]  # for calibration. The test is halfway between.


def _pictures(count: int, size: int, rank: int = 2) -> Tensor:
    """With features at several scales, so that pooling leaves samples apart."""
    octaves = (torch.randn(count, 3, *[cells] * rank) for cells in (1, 3, 9, size))
    return torch.stack([F.interpolate(octave, size) for octave in octaves]).sum(0) / 2


def _text(count: int, length: int) -> dict[str, Tensor]:
    mask = torch.arange(length) < length - torch.arange(count)[:, None] % 3
    return {"input_ids": torch.randint(5, _WORDS, (count, length)), "attention_mask": mask.long()}


def _translation(count: int, length: int) -> dict[str, Tensor]:
    return {**_text(count, length), "decoder_input_ids": _text(count, length // 2)["input_ids"]}


def _pixels(count: int, size: int) -> dict[str, Tensor]:
    return {"pixel_values": _pictures(count, size)}


def _sound(count: int, length: int) -> dict[str, Tensor]:
    return {"input_values": torch.randn(count, length)}


def _speech(count: int, length: int) -> dict[str, Tensor]:
    words = _text(count, length)["input_ids"]
    return {"input_features": torch.randn(count, 80, 64), "decoder_input_ids": words}


def _scenes(count: int, size: int) -> tuple[list[Tensor]]:
    return (list(_pictures(count, size).sigmoid()),)


_TIMM = """
    resnet26d res2net50_26w_4s resnest14d skresnet18 ecaresnet26t gcresnext26ts regnety_004 dla34
    tf_efficientnet_b0 efficientnetv2_rw_t mixnet_s mobilenetv4_conv_small ghostnet_100 rexnet_100
    lcnet_050 repvgg_a0 mobileone_s0 cspresnet50 ese_vovnet19b_dw hrnet_w18_small dpn68 nf_resnet26
    resnetv2_50x1_bit convnextv2_atto inception_next_atto fasternet_t0 poolformer_s12 pvt_v2_b0
    edgenext_xx_small mobilevit_xxs efficientvit_b0 xcit_nano_12_p16_224 focalnet_tiny_srf
"""
_TIMM_OF_ONE_SIZE: dict[str, dict[str, Any]] = {
    "deit_tiny_distilled_patch16_224": {"depth": 2},
    "beit_base_patch16_224": {"depth": 2},
    "eva02_tiny_patch14_224": {"depth": 2, "patch_size": 16},
    "cait_xxs24_224": {"depth": 2},
    "mixer_s16_224": {},
    "pit_ti_224": {},
    "swinv2_tiny_window8_256": {"depths": (2, 2, 2, 2)},
}
_TORCHVISION = """
    alexnet vgg11_bn resnet18 resnext50_32x4d squeezenet1_1 densenet121 googlenet mobilenet_v2
    mobilenet_v3_small mnasnet0_5 shufflenet_v2_x0_5 efficientnet_b0 regnet_x_400mf convnext_tiny
    swin_t swin_v2_t
"""
_NO_DOWNLOAD = {"weights_backbone": None, "num_classes": 5}
_SMALL_SCENES = {**_NO_DOWNLOAD, "min_size": 96, "max_size": 128}
_TORCHVISION_OTHERS: dict[str, tuple[dict[str, Any], Inputs]] = {
    "vit_b_32": ({"image_size": 64}, _pictures),
    "deeplabv3_mobilenet_v3_large": (_NO_DOWNLOAD, _pictures),
    "fcn_resnet50": (_NO_DOWNLOAD, _pictures),
    "r2plus1d_18": ({}, lambda count, size: _pictures(count, size // 4, 3)),
    "ssdlite320_mobilenet_v3_large": (_NO_DOWNLOAD, _scenes),
    "retinanet_resnet50_fpn": ({**_SMALL_SCENES, "score_thresh": 0.0}, _scenes),
    "fcos_resnet50_fpn": ({**_SMALL_SCENES, "score_thresh": 0.0}, _scenes),
    "maskrcnn_resnet50_fpn": ({**_SMALL_SCENES, "rpn_post_nms_top_n_test": 4}, _scenes),
}

# Each config class takes those of these that it knows.
_SMALL = {
    "vocab_size": _WORDS,
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim"], 128),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "pooler_hidden_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim"], 16),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    "num_decoder_layers": 2,
    "num_local_experts": 4,
    "image_size": 64,
    "max_source_positions": 32,
    "conv_dim": (32,) * 7,
}
_TRANSFORMERS: list[tuple[str, Inputs, tuple[int, int]]] = [
    (
        "BertForMaskedLM RobertaForSequenceClassification DistilBertForQuestionAnswering "
        "AlbertForMaskedLM ElectraForTokenClassification DebertaV2ForMaskedLM MPNetForMaskedLM "
        "ModernBertForMaskedLM ConvBertForMaskedLM GPT2LMHeadModel GPTJForCausalLM "
        "GPTNeoXForCausalLM OPTForCausalLM BloomForCausalLM FalconForCausalLM LlamaForCausalLM "
        "MistralForCausalLM MixtralForCausalLM Qwen3ForCausalLM Gemma2ForCausalLM Phi3ForCausalLM "
        "MambaForCausalLM",
        _text,
        (16, 26),
    ),
    (
        "T5ForConditionalGeneration BartForConditionalGeneration PegasusForConditionalGeneration "
        "M2M100ForConditionalGeneration",
        _translation,
        (16, 26),
    ),
    (
        "ViTForImageClassification Dinov2Model BeitModel CLIPVisionModel SiglipVisionModel "
        "ConvNextModel SwinModel",
        _pixels,
        (64, 128),
    ),
    ("Wav2Vec2ForCTC WavLMModel", _sound, (4000, 6400)),
    ("WhisperForConditionalGeneration", _speech, (8, 14)),
]


def _from_transformers(name: str) -> nn.Module:
    cls = getattr(transformers, name)
    defaults = cls.config_class()
    known = {defaults.attribute_map.get(key, key): value for key, value in _SMALL.items()}
    in_stages = hasattr(defaults, "depths")
    options = {
        key: value for key, value in known.items() if key in vars(defaults) or "token" in key
    }
    return cls(
        cls.config_class(**({"depths": [2] * 4, "window_size": 2} if in_stages else options))
    )


def architectures() -> Iterator[Architecture]:
    sizes = (64, 128)
    fixed = {name: {"img_size": 64, **options} for name, options in _TIMM_OF_ONE_SIZE.items()}
    for name, options in {**{name: {} for name in _TIMM.split()}, **fixed}.items():
        build = partial(timm.create_model, name, **options)
        yield Architecture("timm", name, build, _pictures, sizes)
    plain: dict[str, Any] = dict.fromkeys(_TORCHVISION.split(), ({}, _pictures))
    for name, (options, inputs) in {**plain, **_TORCHVISION_OTHERS}.items():
        build = partial(torchvision.models.get_model, name, **options)
        yield Architecture("torchvision", name, build, inputs, sizes)
    for names, inputs, lengths in _TRANSFORMERS:
        for name in names.split():
            build = partial(_from_transformers, name)
            yield Architecture("transformers", name, build, inputs, lengths)
