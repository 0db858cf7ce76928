"""Exported files, run by ONNX Runtime."""

import math
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fxq
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    conv,
    linear,
    module,
    norm,
    own_class,
    small_cnn,
    sqnr,
)
from shippable import CASES, Block, tokens, uneven_block

pytestmark = pytest.mark.xdist_group("onnx")  # the exporter takes long to load


def run(path, *inputs, optimized_path=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized_path)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


@pytest.mark.parametrize("name", ["static", "norm_first", "partly_float", "standalone", "in_place"])
@pytest.mark.slow
def test_the_runtime_agrees_at_any_batch_size(name, tmp_path):
    quantized, path = CASES[name].quantized(), tmp_path / "model.onnx"
    before = quantized(x := batch(size=9))
    fxq.export_onnx(quantized, (batch(size=1),), path)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    for got, want in zip(run(path, x), tree_leaves(before), strict=True):
        assert sqnr(got, want) > 30
    assert_same(quantized(x), before)
    assert __file__.rpartition("/tests/")[0].encode() not in path.read_bytes()


def test_weights_are_int8_and_the_runtime_fuses_every_layer(tmp_path):
    residual = module(lambda self, x: (self.b(self.a(x).relu()) + x).relu(), a=conv(), b=conv())
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(4)
    model = chain(conv(), norm(), nn.ReLU(), nn.MaxPool2d(2), residual, *head)
    path, fused = tmp_path / "model.onnx", tmp_path / "fused.onnx"
    fxq.export_onnx(fxq.quantize(model, [batch(size=64)]), (batch(),), path)
    weights = [t for t in onnx.load(path).graph.initializer if len(t.dims) > 1]
    assert [t.data_type for t in weights] == [onnx.TensorProto.INT8] * 4
    (got,) = run(path, x := batch(size=3), optimized_path=fused)
    ops = Counter(node.op_type for node in onnx.load(fused).graph.node)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"]) == (3, 1, 1)
    assert sqnr(got, model(x)) > 25


def test_a_trained_model_is_converted_first(tmp_path):
    model, x = chain(conv(), Block(), nn.ReLU6(), conv()), batch(size=32)
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared.train()(x).sum().backward()
    fxq.export_onnx(prepared, (x,), tmp_path / "model.onnx")
    assert sqnr(run(tmp_path / "model.onnx", x)[0], fxq.convert_fx(prepared)(x)) > 30
    assert prepared.training


def test_keywords_names_and_other_dynamic_sizes(tmp_path):
    model = module(lambda self, x, gain: self.fc(x) * gain, fc=linear())
    example, path = {"x": torch.randn(4, 7, 16), "gain": torch.rand(16)}, tmp_path / "model.onnx"
    quantized = fxq.quantize(model, [example])
    options = {"dynamic_shapes": {"x": {1: "length"}, "gain": None}, "output_names": ["y"]}
    fxq.export_onnx(quantized, (), path, example_kwargs=example, **options)
    assert onnx.load(path).graph.output[0].name == "y"
    x = example["x"][:, :3].contiguous()
    assert sqnr(run(path, x, example["gain"])[0], quantized(x, example["gain"])) > 40


@pytest.mark.parametrize("mode, bits", [("dynamic", 8), ("weight_only", 8), ("weight_only", 4)])
@pytest.mark.parametrize("keep", [lambda model: model, own_class])
@pytest.mark.slow
def test_other_modes_are_rounded_weights_before_a_float_product(keep, mode, bits, tmp_path):
    table, head = nn.Embedding(50, 40), nn.Linear(40, 50)
    table.weight.data[:, 0] *= 20  # so that its readers are smoothed
    head.weight = table.weight
    model, ids = keep(chain(table, linear(40, 40), nn.GELU(), head)), torch.randint(50, (64, 6))
    quantized = fxq.quantize(model, [ids], mode, weight_bits=bits)
    fxq.export_onnx(quantized, (ids,), path := tmp_path / "model.onnx")
    assert sqnr(run(path, ids[:3])[0], quantized(ids[:3])) > (30 if mode == "dynamic" else 60)
    large = [t for t in onnx.load(path).graph.initializer if math.prod(t.dims) >= 1600]
    assert large and {tensor.data_type for tensor in large} == {onnx.TensorProto.INT8}


def test_a_weight_that_python_code_uses(tmp_path):
    model = module(lambda self, x, unused=None: x @ self.w, w=nn.Parameter(torch.randn(16, 8)))
    quantized, x = fxq.quantize(own_class(model), [batch(VECTOR, 64)]), batch(VECTOR)
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert_quantized_like(run(path, x)[0], model(x), 35)


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Identity])
@pytest.mark.slow
def test_per_channel_qparams(activation, tmp_path):
    model, x = uneven_block(activation), batch(size=32)
    quantized = fxq.quantize(model, [x], "static")
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert sqnr(run(path, x[:5])[0], quantized(x[:5])) > 38


def test_what_has_no_form_is_refused_by_layer(tmp_path):
    with pytest.raises(fxq.ConfigError, match="'lstm' has a recurrent layer.*fxq.save"):
        fxq.export_onnx(CASES["dynamic"].quantized(), (tokens(),), tmp_path / "model.onnx")
    with pytest.raises(fxq.ConfigError, match="not a Sequential"):
        fxq.export_onnx(small_cnn(), (batch(),), tmp_path / "model.onnx")


def test_a_failed_export_keeps_the_old_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    model = module(lambda self, x: self.conv(x) if x.sum() > 0 else self.conv(-x), conv=conv())
    with pytest.raises(fxq.CaptureError, match="torch's exporter cannot take this model"):
        fxq.export_onnx(fxq.quantize(model, [batch()]), (batch(),), path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
