"""Tiny transformers models in folders, with a tokenizer and data for them."""

import random

import tokenizers
import torch
import transformers

WORDS = ["[UNK]", "<s>", *(f"w{i}" for i in range(125)), "é"]
TOKENS = [
    {"input_ids": ids}
    for ids in torch.randint(128, (4, 4, 32), generator=torch.Generator().manual_seed(0))
]
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_OWN = {
    "Mixtral": _EXPERTS,
    "Llama4": {**_EXPERTS, "intermediate_size_mlp": 96},
    "Qwen2Moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
}


def built(name, **changes):
    """Its norms have outliers, so that smoothing takes place."""
    torch.manual_seed(0)
    cls = getattr(transformers, f"{name}ForCausalLM", None) or getattr(transformers, name)
    model = cls(cls.config_class(**{**_SIZES, **_OWN.get(name, {}), **changes})).eval()
    for path, weight in model.named_parameters():
        if "norm" in path.lower() and weight.shape == (64,):
            weight.data[::16] += 8
        elif "up_proj" in path and weight.dim() == 2:
            weight.data[::16] *= 8
    return model


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    template = "<s>{% for m in messages %} w0 {{ m['content'] }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="[UNK]", bos_token="<s>", chat_template=template
    )


def saved(model, folder):
    model.save_pretrained(folder, max_shard_size="150kB")
    tokenizer().save_pretrained(folder)
    return folder


def lines(count=40):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS[2:], k=12)) + " " for _ in range(count)]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
