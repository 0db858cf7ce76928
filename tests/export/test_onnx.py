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


def run(path, *inputs, optimized_path="", exact=False):
    options = onnxruntime.SessionOptions()
    if exact:  # or else MatMulNBits rounds its input
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized_path)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(y) for y in session.run(None, feed)]


def ops_of(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def sizes_of(path, index=0):
    dims = onnx.load(path).graph.input[index].type.tensor_type.shape.dim
    return [dim.dim_value or None for dim in dims]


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
    ops = ops_of(fused)
    assert (ops["QLinearConv"], ops["QLinearAdd"], ops["QGemm"]) == (3, 1, 1)
    assert sqnr(got, model(x)) > 25


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
def test_what_the_activation_cuts_off_takes_no_levels_before_a_residual(activation, tmp_path):
    block = module(lambda self, x: self.cut(self.a(x) + x), a=conv(), cut=activation())
    with torch.no_grad():
        block.a.bias[0] = -100  # a dead channel, which is nearly all of the conv's own range
    model, x = chain(conv(), nn.ReLU(), block, conv()), batch(size=64)
    quantized = fxq.quantize(model, [x], "static")
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert sqnr(run(path, x)[0], model(x)) > sqnr(quantized(x), model(x)) - 3


def test_a_trained_model_is_converted_first(tmp_path):
    model, x = chain(conv(), Block(), nn.ReLU6(), conv()), batch(size=32)
    prepared = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared.train()(x).sum().backward()
    fxq.export_onnx(prepared, (x,), tmp_path / "model.onnx")
    assert sqnr(run(tmp_path / "model.onnx", x)[0], fxq.convert_fx(prepared)(x)) > 30
    assert prepared.training


def test_keywords_names_and_other_dynamic_sizes(tmp_path):
    model = module(lambda self, x, gain: self.fc(x) * gain, fc=linear())
    example, path = {"gain": torch.rand(16), "x": torch.randn(4, 7, 16)}, tmp_path / "model.onnx"
    quantized = fxq.quantize(model, [example])
    options = {"dynamic_shapes": {"x": {1: "length"}, "gain": None}, "output_names": ["y"]}
    fxq.export_onnx(quantized, (), path, example_kwargs=example, **options)
    assert onnx.load(path).graph.output[0].name == "y"
    x = example["x"][:, :3].contiguous()
    assert sqnr(run(path, example["gain"], x)[0], quantized(x, example["gain"])) > 40


@pytest.mark.parametrize("mode, bits", [("dynamic", 8), ("weight_only", 8), ("weight_only", 4)])
@pytest.mark.parametrize("keep", [lambda model: model, own_class])
@pytest.mark.slow
def test_other_modes_take_the_runtimes_own_kernel(keep, mode, bits, tmp_path):
    table, head = nn.Embedding(50, 40), nn.Linear(40, 50)
    table.weight.data[:, 0] *= 20  # so that its readers are smoothed
    head.weight = table.weight
    model, ids = keep(chain(table, linear(40, 40), nn.GELU(), head)), torch.randint(50, (64, 6))
    quantized = fxq.quantize(model, [ids], mode, weight_bits=bits)
    fxq.export_onnx(quantized, (ids,), path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    (got,) = run(path, ids[:3], optimized_path=tmp_path / "fused.onnx", exact=True)
    assert sqnr(got, quantized(ids[:3])) > (30 if mode == "dynamic" else 60)
    assert ops_of(tmp_path / "fused.onnx")["MatMulNBits"] == 2
    large = [t for t in onnx.load(path).graph.initializer if math.prod(t.dims) >= 1600]
    kinds = {onnx.TensorProto.INT8, *[onnx.TensorProto.UINT4] * (bits == 4)}
    assert {tensor.data_type for tensor in large} == kinds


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


def test_it_tells_the_share_that_each_runtime_fuses(tmp_path):
    model, x = chain(conv(), nn.ReLU(), conv(), nn.ReLU(), conv(4, 8)), batch()
    shares = fxq.export_onnx(
        fxq.quantize(model, [x], "static"), (x,), path := tmp_path / "model.onnx"
    )
    run(path, x, optimized_path=tmp_path / "fused.onnx")
    assert ops_of(tmp_path / "fused.onnx")["QLinearConv"] == 2  # the last writes float
    assert shares == {"onnxruntime": 0.5, "openvino": 1}


def upsampler():
    model = chain(conv(), nn.Upsample(scale_factor=2, mode="bilinear"), conv(stride=2))
    return fxq.quantize(model, [batch(size=64)], "static")


@pytest.mark.slow
def test_the_image_size_is_dynamic_in_onnx_and_in_torchs_export(tmp_path):
    quantized, other = upsampler(), batch((4, 11, 5), 3)
    fxq.export_onnx(quantized, (batch(),), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [None, 4, None, None]
    assert sqnr(run(path, other)[0], quantized(other)) > 35
    shapes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(quantized, (batch(),), dynamic_shapes=shapes)
    assert_same(program.module()(other), quantized(other))


BRANCHES = {
    "odd": (lambda x: x.size(3) % 2, [None, 4, None, 8]),
    "equal": (lambda x: x.size(3) == 8, [None, 4, None, 8]),
    "another": (lambda x: x.size(3) == 77, [None, 4, None, 8]),
    "wide": (lambda x: x.size(3) > 6, [None, 4, None, 8]),
    "far wider": (lambda x: x.size(3) // 32 > 20, [None, 4, None, 8]),
    "a number": (lambda x: int(x.size(2)) > 4, [None, 4, 8, None]),
    "shorter side": (lambda x: min(x.shape[2:]) > 64, [None, 4, 8, 8]),
    "square": (lambda x: x.size(2) == x.size(3), [None, 4, 8, 8]),
    "past all memory": (lambda x: x.size(3) > 2**40, [None, 4, None, 8]),
    "one item": (lambda x: x.size(0) == 1, [4, 4, None, None]),
    "more than one": (lambda x: x.size(3) > 1, [None, 4, None, 8]),
    "many": (lambda x: x.size(0) > 3, [4, 4, None, None]),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model's code fixes dimension 0")
@pytest.mark.parametrize("name", BRANCHES)
def test_a_size_that_the_code_branches_on_stays_fixed(name, tmp_path):
    test, sizes = BRANCHES[name]
    model, x = module(lambda self, x: self.a(x) if test(x) else -self.a(x), a=conv()), batch(size=4)
    fxq.export_onnx(fxq.quantize(model, [x]), (x,), path := tmp_path / "model.onnx")
    assert sizes_of(path) == sizes


def checked_first(x):
    assert x.size(3) % 8 == 0
    return -x if x.size(3) > 64 else x


def checked_within(x):
    if x.size(3) > 64:
        assert x.size(3) % 8 == 0
        return -x
    return x


def only_even(x):
    return nn.functional.pixel_unshuffle(x, 2) if x.size(3) > 64 else x


def by_value(x):
    return -x if x.size(3) > 64 and x.sum() > 0 else x


@pytest.mark.slow
@pytest.mark.parametrize("tail", [checked_first, checked_within, only_even, by_value])
def test_a_branch_counts_though_its_nearest_size_cannot_be_exported(tail, tmp_path):
    model, x = module(lambda self, x: tail(self.a(x)), a=conv()), batch()
    fxq.export_onnx(fxq.quantize(model, [x]), (x,), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [None, 4, None, 8]


@pytest.mark.slow
def test_the_right_input_is_fixed_whatever_the_order_of_keywords(tmp_path):
    def forward(self, x, other):
        return (self.a(x) if x.size(3) < 20 else -self.a(x)) + other.mean()

    example, path = {"other": torch.randn(5), "x": batch()}, tmp_path / "model.onnx"
    quantized = fxq.quantize(module(forward, a=conv()), [example])
    fxq.export_onnx(quantized, (), path, example_kwargs=example)
    assert (sizes_of(path, 0), sizes_of(path, 1)) == ([None], [None, 4, None, 8])


@pytest.mark.slow
def test_a_loop_over_the_batch_leaves_the_image_size_dynamic(tmp_path):
    model = module(lambda self, x: torch.stack([y.softmax(0) for y in self.a(x)]), a=conv())
    quantized = fxq.quantize(model, [x := batch(size=2)])
    with pytest.warns(fxq.FxqWarning, match="fixes dimension 0"):
        fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [2, 4, None, None]


@pytest.mark.slow
def test_sizes_whose_formulas_would_grow_without_end_are_fixed(tmp_path):
    from timm.layers import Conv2dSame

    model, x = chain(*(Conv2dSame(4, 4, 3, 2) for _ in range(6))), batch((4, 128, 128), 2)
    quantized = fxq.quantize(model, [x], "static")
    with pytest.warns(fxq.FxqWarning, match="sizes are fixed"):
        fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [None, 4, 128, 128]
    assert sqnr(run(path, x[:1])[0], quantized(x[:1])) > 40


@pytest.mark.slow
def test_the_least_input_of_a_conv_is_no_branch(tmp_path):
    model, x = chain(nn.Conv2d(4, 4, 4, 4), nn.Conv2d(4, 4, 2, 2)), batch((4, 32, 32))
    fxq.export_onnx(fxq.quantize(model, [x]), (x,), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [None, 4, None, None]


@pytest.mark.slow
def test_a_size_that_the_code_only_limits_stays_dynamic(tmp_path):
    def forward(self, x):
        if x.size(3) > 100:
            raise ValueError("too wide")
        return self.a(x)

    quantized = fxq.quantize(module(forward, a=conv()), [batch()])
    fxq.export_onnx(quantized, (batch(),), path := tmp_path / "model.onnx")
    assert sizes_of(path) == [None, 4, None, None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_the_length_of_a_text_is_dynamic(kind, tmp_path):
    import transformers

    def text(length):
        ids = torch.randint(99, (2, length))
        mask = torch.arange(length).lt(length - 2).expand(2, -1).long()
        return {"attention_mask": mask, "input_ids": ids}

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 99}
    sizes["num_key_value_heads"] = 1
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=1, use_cache=False)
    model = transformers.AutoModel.from_config(config).eval()
    quantized, other = fxq.quantize(model, [text(12)], "weight_only"), text(31)
    fxq.export_onnx(quantized, (), path := tmp_path / "model.onnx", example_kwargs=text(12))
    assert sqnr(run(path, *other.values(), exact=True)[0], quantized(**other)[0]) > 60


def test_a_large_model_has_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("fxq.export.onnx_file.MOST_BYTES", 100)
    quantized, x = (
        fxq.quantize(chain(linear(16, 300)), [batch(VECTOR, 64)], "static"),
        batch(VECTOR),
    )
    fxq.export_onnx(quantized, (x,), path := tmp_path / "model.onnx")
    assert {file.name for file in tmp_path.iterdir()} == {"model.onnx", "model.onnx.data"}
    assert path.stat().st_size < 16 * 300 and sqnr(run(path, x)[0], quantized(x)) > 60


@pytest.mark.slow
def test_a_detector_finds_the_same_boxes(tmp_path):
    from torchvision.models.detection import RetinaNet, anchor_utils

    body = chain(nn.Conv2d(3, 8, 3, 4), nn.ReLU())
    body.out_channels, anchors = 8, anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"anchor_generator": anchors, "score_thresh": 0.0, "detections_per_img": 5}
    model, images = RetinaNet(body, 2, 32, 64, **options).eval(), [torch.rand(3, 32, 32)]
    quantized, other = fxq.quantize(model, [(images,)], "static"), torch.rand(3, 40, 36)
    fxq.export_onnx(quantized, (images,), path := tmp_path / "model.onnx")
    boxes, scores, _ = run(path, other)
    assert boxes.shape == (5, 4) and sqnr(scores, quantized([other])[0]["scores"]) > 30
