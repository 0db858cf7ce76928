"""`save_pretrained`, `from_pretrained` and `pipeline`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import fxq
from checkpoints import TOKENS, built, files_of, tokenizer
from helpers import assert_same, sqnr

X = TOKENS[0]


@pytest.fixture(scope="module")
def quantized():
    return fxq.quantize(built("Llama", tie_word_embeddings=True), TOKENS, weight_bits=4)


@pytest.fixture
def folder(quantized, tmp_path):
    quantized.save_pretrained(tmp_path / "model", max_shard_size="20kB")
    return tmp_path / "model"


class FloatMatrices(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        y = func(*args, **(kwargs or {}))
        if isinstance(y, torch.Tensor) and y.is_floating_point() and not y.is_meta:
            self.count += type(y) is torch.Tensor and y.numel() >= 32 * 64
        return y


def test_it_loads_without_float_weights_and_saves_again(quantized, folder, tmp_path):
    with FloatMatrices() as made:
        loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert not made.count and len(list(folder.glob("*.safetensors"))) > 2
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    pickle.loads(pickle.dumps(copy.deepcopy(loaded))).save_pretrained(tmp_path / "again")
    others = (
        fxq.load_pretrained(tmp_path / "again"),
        fxq.load(folder, built("Llama", tie_word_embeddings=True)),
    )
    for other in (loaded, *others):
        assert_same(other(**X).logits, quantized(**X).logits)
        assert fxq.summary(other).output_error == fxq.summary(quantized).output_error


def test_a_pipeline_reads_it(quantized, folder):
    (words := tokenizer()).save_pretrained(folder)
    options = {"max_new_tokens": 4, "do_sample": False}
    (answer,) = transformers.pipeline("text-generation", str(folder))(
        "w1 w2", return_tensors=True, **options
    )
    want = quantized.generate(**words("w1 w2", return_tensors="pt"), **options)
    assert answer["generated_token_ids"] == want[0].tolist()


def test_the_options_of_from_pretrained_hold(quantized, folder):
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(folder)
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cpu", attn_implementation="eager"
    )
    logits = loaded(**X).logits
    assert logits.dtype == torch.bfloat16 and sqnr(logits.float(), quantized(**X).logits) > 25
    assert loaded.generation_config.max_new_tokens == 7
    loaded = AutoModelForCausalLM.from_pretrained(folder, pad_token_id=5, output_hidden_states=True)
    assert loaded.config.pad_token_id == 5 and len(loaded(**X).hidden_states) == 3
    loaded.save_pretrained(folder)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert loaded.config.pad_token_id == 5 and len(loaded(**X).hidden_states) == 3
    with pytest.raises(fxq.ConfigError, match="one device"):
        AutoModelForCausalLM.from_pretrained(folder, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(fxq.FileError, match="Load it as LlamaForCausalLM"):
        transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def test_a_missing_or_foreign_shard_is_refused(quantized, folder, tmp_path):
    other = fxq.quantize(built("Llama", tie_word_embeddings=True), TOKENS[:2], weight_bits=4)
    other.save_pretrained(tmp_path / "other", max_shard_size="20kB")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    for shard in (first, second):
        with pytest.raises(fxq.FileError, match="only a part"):
            fxq.load(shard, built("Llama"))
    second.write_bytes(files_of(tmp_path / "other")[second.name])
    with pytest.raises(fxq.FileError, match="another save"):
        AutoModelForCausalLM.from_pretrained(folder)
    second.unlink()
    with pytest.raises((fxq.FileError, OSError), match=second.name):
        AutoModelForCausalLM.from_pretrained(folder)
    other.save_pretrained(folder)
    assert len(list(folder.glob("*.safetensors"))) == 1


@pytest.mark.slow
def test_without_fxq_it_does_not_load_and_fxq_imports_no_transformers(folder):
    arguments = f"{str(folder)!r}, ignore_mismatched_sizes=True"
    load = f"transformers.AutoModelForCausalLM.from_pretrained({arguments})"
    lead = "import sys, fxq; assert 'transformers' not in sys.modules;"
    without, first = (
        subprocess.run(
            [sys.executable, "-c", f"{code}import transformers; {load}"],
            capture_output=True,
            text=True,
        )
        for code in ("", lead)
    )
    assert without.returncode and "`import fxq`" in without.stderr.splitlines()[-1]
    assert not first.returncode, first.stderr
