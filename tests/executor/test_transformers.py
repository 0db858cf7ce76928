"""Each layer of a transformer is one native call, and all that drives a model still works."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import fxq
from helpers import assert_same, reloaded, sqnr
from replaying import native_calls, without_executor

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
DECODER = {
    **SMALL,
    "intermediate_size": 96,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 99}
MODELS = {
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "Gemma 3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DECODER, sliding_window=6)),
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, bos_token_id=1, eos_token_id=2)),
    "T5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
}
IDS = torch.arange(3, 23).view(2, 10)
PADDED = {"input_ids": IDS, "attention_mask": torch.arange(10).ge(torch.tensor([[0], [3]])).long()}
GENERATION = {"max_new_tokens": 6, "eos_token_id": None, "pad_token_id": 0, "do_sample": False}
WAYS = {
    "greedy": {"input_ids": IDS[:1]},
    "padding": PADDED,
    "beams": {**PADDED, "num_beams": 3},
    "static cache": {**PADDED, "cache_implementation": "static", "disable_compile": True},
    "no cache": {**PADDED, "use_cache": False},
}


def quantized(name, mode="weight_only", dtype=torch.float32):
    torch.manual_seed(0)
    model = MODELS[name]().eval().to(dtype)
    example = {"input_ids": IDS, **({"decoder_input_ids": IDS} if name == "T5" else {})}
    return model, fxq.quantize(model, [example], mode)


def logits(model, **options):
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**GENERATION, **wanted, **options).logits)


def layers_of(model):
    return [m for m in model.modules() if isinstance(m, hf.GradientCheckpointingLayer)]


@pytest.mark.parametrize("name", MODELS)
def test_generation_is_that_of_python(name):
    model = quantized(name)[1]
    plain = without_executor(model)
    for way, options in WAYS.items():
        assert sqnr(logits(model, **options), logits(plain, **options)) > 70, way
        latest = [layer._compiled_call_impl.replay.bound[0] for layer in layers_of(model)]
        assert {bound.recording.refusal for bound in latest} == {None}, way


@pytest.fixture(scope="module")
def llama():
    return quantized("Llama")


def test_the_first_call_gives_what_later_ones_do_and_so_do_copies(llama):
    model, original = copy.deepcopy(llama[1]), llama[0]
    want, count = model(IDS).logits, native_calls(model, IDS)
    assert count == 6  # two layers, the embedding, the rotations, the last norm and the head
    for other in (model, pickle.loads(pickle.dumps(model)), reloaded(model, original)):
        assert_same(other(IDS).logits, want)
        assert native_calls(other, IDS) == count


def test_hooks_see_each_call_and_may_change_it(llama):
    model, seen = copy.deepcopy(llama[1]), []
    before, attention = model(IDS).logits, model.model.layers[1].self_attn
    handles = [
        attention.q_proj.register_forward_hook(lambda *given: seen.append(given[2].shape)),
        attention.register_forward_hook(lambda *given: (given[2][0] * 9, None)),
    ]
    got = model(IDS).logits
    model(IDS[:1])
    assert seen == [(2, 10, 64), (1, 10, 64)] and not got.allclose(before)
    assert sqnr(got, without_executor(model)(IDS).logits) > 70
    for handle in handles:
        handle.remove()
    assert_same(model(IDS).logits, before)


def test_attentions_and_hidden_states_are_given_when_asked_for(llama):
    model = copy.deepcopy(llama[1])
    model(IDS), model.set_attn_implementation("eager")
    plain, options = (
        without_executor(model),
        {"output_attentions": True, "output_hidden_states": True},
    )
    for _ in range(2):
        got, want = model(IDS, **options), plain(IDS, **options)
        pairs = zip(
            got.attentions + got.hidden_states, want.attentions + want.hidden_states, strict=True
        )
        assert len(got.attentions) == 2 and all(sqnr(*pair) > 70 for pair in pairs)
        assert model(IDS).attentions is None


def test_threads_generate_at_once(llama):
    model = copy.deepcopy(llama[1])
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda ids: logits(model, input_ids=ids), IDS.view(4, 1, 5)))
    assert_same(got, [logits(model, input_ids=ids) for ids in IDS.view(4, 1, 5)])


def test_a_bfloat16_model_is_as_close_to_float_as_in_python():
    model, result = quantized("Llama", dtype=torch.bfloat16)
    want = model.float()(IDS).logits
    assert sqnr(result(IDS).logits, want) > sqnr(without_executor(result)(IDS).logits, want) - 1


@pytest.mark.parametrize("qconfig", ["default_qconfig", "default_dynamic_qconfig"])
def test_debug_gives_the_same_bits(qconfig):
    model = hf.BertModel(hf.BertConfig(**SMALL, intermediate_size=96)).eval()
    mapping = fxq.QConfigMapping().set_global(getattr(fxq, qconfig))
    prepared = fxq.prepare_fx(model, mapping, (), example_kwargs=PADDED)
    fxq.calibrate(prepared, [PADDED])
    native, defined = (
        fxq.convert_fx(prepared, debug=debug)(**PADDED)[0] for debug in (False, True)
    )
    assert_same(native, defined)
