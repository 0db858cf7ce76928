"""A block at a time gives what the whole model does."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from accelerate import cpu_offload, disk_offload
from torch import nn

import fxq
from checkpoints import TOKENS, built, saved
from fxq.ops import paging
from fxq.ptq.blocks import walk, widening
from fxq.ptq.blocks.scouting import Scout
from fxq.ptq.blocks.workplace import Workplace
from fxq.ptq.techniques import driver
from fxq.ptq.techniques.tasks import Task
from fxq.runtime.state import whole_plan
from helpers import assert_same, batch, chain, in_python, linear, module, sqnr

pytestmark = pytest.mark.usefixtures("small_tensors_are_paged")


def blocks(count=4, forward=lambda self, x: x + self.b(self.a(x).tanh())):
    return nn.ModuleList(module(forward, a=linear(), b=linear()) for _ in range(count))


def plain(self, x):
    x = self.first(x)
    for block in self.blocks:
        x = block(x)
    return self.last(x)


def with_a_skip(self, x):
    early = self.blocks[0](self.first(x))
    return self.last(self.blocks[3](self.blocks[2](self.blocks[1](early) * 2)) + early)


def twice(self, x):
    return plain(self, plain(self, x))


def through_a_list(self, x):
    kept = [self.first(x)]
    for block in self.blocks:
        block(kept)
    return self.last(kept[-1])


def net(forward=plain, count=4):
    inner = [lambda self, kept: kept.append(self.b(self.a(kept[-1])))] * (forward is through_a_list)
    return module(forward, first=linear(), blocks=blocks(count, *inner), last=linear()).eval()


@pytest.mark.parametrize(
    "forward, length", [(plain, 4), (with_a_skip, 4), (twice, 0), (through_a_list, 0)]
)
@pytest.mark.parametrize("keep", [lambda model: model, in_python])
@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_stages_give_what_one_run_does(forward, length, keep, mode, monkeypatch):
    model, data = (
        keep(net(forward)),
        [batch((16,), 48) * torch.logspace(0, -2, 16) for _ in range(3)],
    )
    assert len(Scout(model, ("", data[0]), None).chain().blocks) == length
    want = fxq.quantize(model, data, mode)
    stages, gather = set(), driver.gather
    monkeypatch.setattr(driver, "gather", lambda *a: stages.add(a[0].stage) or gather(*a))
    monkeypatch.setattr(driver, "_LEAST_BUDGET", 1)
    monkeypatch.setattr(walk, "_MOST_IN_MEMORY", 4000)
    assert_same(fxq.quantize(model, data, mode).state_dict(), want.state_dict())
    assert len(stages) == length + 1


def test_a_block_runs_as_often_whatever_the_depth(monkeypatch):
    monkeypatch.setattr(driver, "_LEAST_BUDGET", 1)

    def runs(count):
        seen = Counter()

        def forward(self, x):
            seen[self.number] += len(x) == 24
            return x + self.b(self.a(x))

        inner = nn.ModuleList(map(in_python, blocks(count, forward)))
        model = in_python(module(plain, first=linear(), blocks=inner, last=linear()))
        for number, block in enumerate(model.blocks):
            block.number = number
        fxq.quantize(model, [batch((16,), 24) for _ in range(5)], weight_bits=4, group_size=8)
        return seen[0]

    assert runs(2) == runs(8)


def test_only_results_that_will_be_read_are_kept():
    model, x = in_python(net(with_a_skip)), batch((16,))
    chain = Scout(model, ("", x), None).chain()
    assert chain.last_readers == [float("inf")] * 2 + [3, float("inf")]


@pytest.mark.parametrize("tokens, rows", [(None, 16384), (1024, 1024)])
def test_the_sample_has_the_size_that_is_asked_for(tokens, rows, monkeypatch):
    model, found, gather = chain(nn.Embedding(50, 16), linear()), [], driver.gather
    monkeypatch.setattr(driver, "gather", lambda *a: found.extend(a[1].values()) or gather(*a))
    fxq.quantize(
        model, list(torch.randint(50, (32, 8, 64))), weight_bits=4, group_size=8, tokens=tokens
    )
    assert [statistics.count for statistics in found] == [rows]


@pytest.mark.parametrize(
    "options", [{"tokens": 0}, {"tokens": 1.5}, {"device": "gpu"}, {"device": "cuda:99"}]
)
def test_a_bad_size_or_device_is_refused(options):
    with pytest.raises(fxq.ConfigError, match=next(iter(options))):
        fxq.quantize(net(), [batch((16,))], **options)


def by_transformers(folder):
    places = {
        "model.embed_tokens": "disk",
        "lm_head": "disk",
        "model.layers.0": "cpu",
        "model.layers.1": "disk",
    }
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=folder / "off"
    )


def by_accelerate(offload):
    return lambda folder: offload(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


@pytest.mark.parametrize(
    "name, load, options",
    [
        ("Llama", by_transformers, {}),
        ("Mixtral", by_transformers, {"weight_bits": 4}),
        (
            "Llama",
            by_accelerate(lambda model, at: disk_offload(model, at / "off", "cpu")),
            {"mode": "dynamic"},
        ),
        (
            "Llama",
            by_accelerate(lambda model, _: cpu_offload(model, "cpu")),
            {"mode": "weight_only"},
        ),
    ],
)
def test_an_offloaded_model_gives_what_one_in_memory_does(name, load, options, tmp_path):
    model = built(name, tie_word_embeddings=load is by_transformers)
    offloaded, x = load(saved(model, tmp_path)), TOKENS[0]
    want, got = (fxq.quantize(each, TOKENS, **options) for each in (model, offloaded))
    assert_same(offloaded(**x).logits, model(**x).logits)
    assert not any(map(paging.is_mapped, (*got.parameters(), *got.buffers())))
    assert_same(got(**x).logits, want(**x).logits)


def test_an_offloaded_model_is_left_as_it_was_by_a_failure(tmp_path):
    model = built("Llama")
    offloaded, x = by_transformers(saved(model, tmp_path)), TOKENS[0]
    with pytest.raises(IndexError):
        fxq.quantize(offloaded, [x, {"input_ids": x["input_ids"] + 9999}], inplace=True)
    assert offloaded.lm_head.weight.is_meta and offloaded.hf_device_map
    assert_same(offloaded(**x).logits, model(**x).logits)
    assert fxq.quantize(offloaded, TOKENS, "dynamic", inplace=True) is offloaded
    assert 25 < sqnr(copy.deepcopy(offloaded)(**x).logits, model(**x).logits) < 90


def test_a_paged_tensor_keeps_its_layout_and_what_is_written_to_it():
    x = torch.randn(4, 8, 16, 16).to(torch.bfloat16, memory_format=torch.channels_last)
    paged = paging.spilled(x)
    paging.release([paged])
    assert paging.is_mapped(paged) and paged.stride() == x.stride() and paged.equal(x)
    paging.release([paged.neg_()])
    assert paged.equal(-x)


def test_a_batch_may_go_past_a_block_or_through_another():
    def forward(self, x):
        for number, block in enumerate(self.blocks):
            x = x if number == len(x) % 4 else block(x)
        return self.last(x)

    model = module(forward, blocks=nn.ModuleList(map(in_python, blocks())), last=linear()).eval()
    data = [batch((16,), size) for size in (65, 66, 67, 64)]
    want = fxq.quantize(model, data, "static")
    got = fxq.quantize(cpu_offload(copy.deepcopy(model), "cpu"), data, "static")
    for x in data:
        assert sqnr(got(x), model(x)) > sqnr(want(x), model(x)) - 0.5


def test_results_spill_under_inference_mode(monkeypatch):
    monkeypatch.setattr(walk, "_MOST_IN_MEMORY", 0)
    model, x = in_python(net(torch.inference_mode()(plain))), batch((16,), 64)
    assert (
        sqnr(fxq.quantize(cpu_offload(copy.deepcopy(model), "cpu"), [x], "dynamic")(x), model(x))
        > 30
    )


@pytest.mark.parametrize("batches, are_rounded", [(8, False), (9, True)])
def test_with_many_tokens_a_block_is_tuned_on_what_the_rounded_ones_give(
    batches, are_rounded, monkeypatch
):
    model = in_python(module(plain, first=nn.Embedding(50, 16), blocks=blocks(2), last=linear()))
    ids, means, solve = torch.randint(50, (batches, 16, 64)), [], Task.solve
    monkeypatch.setattr(
        Task,
        "solve",
        lambda task, found: means.append(found[task.layers[0]].mean) or solve(task, found),
    )
    mapping = {"": fxq.get_weight_only_qconfig(4, 8), "module_name": [("first", None)]}
    quantized = fxq.quantize(model, list(ids), qconfig_mapping=mapping, correct_bias=False)
    with torch.no_grad():
        hidden = (m.blocks[1](m.blocks[0](m.first(ids))).flatten(0, 2) for m in (model, quantized))
        assert [sqnr(means[-1][0], y.mean(0)) > 70 for y in hidden] == [
            not are_rounded,
            are_rounded,
        ]


def test_experts_that_are_already_rounded_still_feed_later_blocks(monkeypatch):
    model, few_tokens = built("Mixtral"), {"input_ids": TOKENS[0]["input_ids"][:2]}
    prepared = fxq.prepare_fx(
        model, {"": fxq.get_weight_only_qconfig(4, 32)}, (), example_kwargs=TOKENS[0]
    )
    with pytest.warns(UserWarning, match="4-bit weights need"):
        fxq.compensate(prepared, [few_tokens])
    experts = [use.experts for _, use in whole_plan(prepared).weights.uses() if use.experts]
    assert {tuning.qdata is None for tuning in experts[0].values()} == {False, True}
    monkeypatch.setattr(driver, "_ENOUGH_ROWS_AT_4_BITS", 0)
    stacks, with_weights = [], walk.Walk.with_weights
    monkeypatch.setattr(
        walk.Walk, "with_weights", lambda self, w: stacks.extend(w.items()) or with_weights(self, w)
    )
    with pytest.warns(UserWarning, match="4-bit weights need"):
        fxq.compensate(prepared, TOKENS)
    assert stacks and all(sqnr(rounded, stored) > 12 for stored, rounded in stacks)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("bias", [False, True])
def test_slow_narrow_products_are_taken_in_float32(monkeypatch, mode, bias):
    layer, x = nn.Linear(64, 50, bias).bfloat16(), torch.randn(2, 16, 64).bfloat16()
    wanted = copy.deepcopy(layer).double()(x.double()).bfloat16()
    calls, product = [], widening._product
    monkeypatch.setattr(widening, "has_cpu_products", lambda _: False)
    monkeypatch.setattr(widening, "_MOST_WEIGHTS", 64 * 16)
    monkeypatch.setattr(widening, "_product", lambda *a: calls.append(a) or product(*a))
    with mode(), Workplace().running(layer):
        torch.testing.assert_close(layer(x), wanted, rtol=2**-7, atol=1e-5)
    assert len(calls) == 1


def test_a_chain_is_found_though_widened_products_round_otherwise(monkeypatch):
    product = widening._product
    monkeypatch.setattr(widening, "has_cpu_products", lambda _: False)
    monkeypatch.setattr(widening, "_product", lambda *operands: product(*operands) * 1.02)
    scout = Scout(net().bfloat16(), ("", torch.randn(32, 16).bfloat16()), None)
    assert len(scout.chain().blocks) == 4
