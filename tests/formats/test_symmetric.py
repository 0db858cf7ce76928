"""Symmetric 4-bit groups, through every stage that reads a weight format."""

import io
import pickle

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    linear,
    module,
    own_class,
    reloaded,
    sqnr,
)
from shippable import Speller, tokens

SYMMETRIC = {"": fxq.get_weight_only_qconfig(4, symmetric=True)}
NO_TECHNIQUES = dict.fromkeys(("smooth", "search_ranges", "compensate", "correct_bias"), False)


def converted(model, x, **options):
    return fxq.convert_fx(fxq.prepare_fx(model, SYMMETRIC, (x,)), **options)


def test_it_is_the_nearest_of_16_levels_around_zero_and_stores_no_zero_point():
    model, x = chain(nn.Linear(96, 32, bias=False)), batch((96,))
    groups = model[0].weight.detach().view(32, 3, 32)
    scale = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16().float()
    wanted = ((groups / scale).round().clamp(-8, 7) * scale).view(32, 96)
    quantized = converted(model, x)
    assert_same(quantized[0].weight + 0, wanted)
    assert sqnr(quantized(x), F.linear(x, wanted)) > 80
    assert sum(tensor.nbytes for tensor in quantized.state_dict().values()) * 8 == 4.5 * 96 * 32


@pytest.mark.parametrize("keep", [lambda model: model, own_class])
def test_embeddings_attention_and_recurrent_layers_survive_every_copy(keep):
    model, ids = keep(Speller().eval()), tokens()
    quantized = converted(model, ids)
    assert_quantized_like(quantized(ids), model(ids), 12)
    assert_same(quantized.embed.weight + 0, quantized.out.weight + 0)
    twins = converted(model, ids, debug=True), pickle.loads(pickle.dumps(quantized))
    for twin in (*twins, reloaded(quantized, model)):
        assert_same(twin(ids), quantized(ids))


def test_a_recurrent_layer_and_a_functional_weight():
    def forward(self, x, unused=None):
        return self.rnn(x @ self.matrix)[0]

    model = module(forward, rnn=nn.GRU(64, 64), matrix=nn.Parameter(torch.randn(64, 64) / 8))
    quantized = converted(own_class(model), x := batch((3, 64)))
    assert_quantized_like(quantized(x), model(x), 14)
    assert_same(converted(model, x, debug=True)(x), quantized(x))
    assert not [key for key in quantized.state_dict() if "zero_point" in key]


def test_the_techniques_lessen_its_error():
    model, mixing = chain(linear(64, 64)), torch.randn(8, 64)
    x, unseen = (torch.randn(2048, 8) @ mixing + 0.1 * torch.randn(2048, 64) for _ in range(2))
    plain = fxq.quantize(model, [x], qconfig_mapping=SYMMETRIC, **NO_TECHNIQUES)
    tuned = fxq.quantize(model, [x], qconfig_mapping=SYMMETRIC)
    assert sqnr(tuned(unseen), model(unseen)) > sqnr(plain(unseen), model(unseen)) + 6


@pytest.mark.xdist_group("onnx")
def test_scripts_the_reference_model_and_onnx_have_the_same_weights(tmp_path):
    model, ids = chain(nn.Embedding(20, 40), linear(40, 24)), tokens()
    prepared = fxq.prepare_fx(model, SYMMETRIC, (ids,))
    quantized = fxq.convert_fx(prepared)
    fxq.export_onnx(quantized, (ids,), path := tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()  # by default MatMulNBits rounds its input
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    session = onnxruntime.InferenceSession(path, options)
    (got,) = session.run(None, {session.get_inputs()[0].name: ids.numpy()})
    assert sqnr(torch.from_numpy(got), quantized(ids)) > 70
    reference = fxq.convert_to_reference_fx(fxq.prepare_fx(model[1:], SYMMETRIC, (model[0](ids),)))
    assert sqnr(reference(quantized[0](ids)), quantized(ids)) > 70
    scripted = torch.jit.load(io.BytesIO(torch.jit.script(quantized).save_to_buffer()))
    assert_same(scripted(ids), quantized(ids))
