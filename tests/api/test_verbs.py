import copy
import gc
import io
import math
import pickle
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxq
from fxq import _C
from fxq.ops.native import kernels_of
from helpers import (
    IMAGE,
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    calibrated,
    called,
    chain,
    checked,
    conv,
    int8,
    linear,
    module,
    norm,
    prepare,
    rows_of,
    small_cnn,
)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = chain(conv(), norm(), nn.ReLU()), conv()

    def forward(self, x):
        h = nn.functional.max_pool2d(self.body(x), 2)
        return self.head(h) if x.any() else h


def nested():
    return chain(conv(), module_with_pool(), Branching())


def module_with_pool():
    return module(
        lambda self, x: nn.functional.max_pool2d(x, 2) + torch.ops.aten.neg.default(x).mean()
    )


MODELS = pytest.mark.parametrize("build", [small_cnn, lambda: Branching().eval(), nested])


@pytest.mark.parametrize(
    "build", [torchvision.models.resnet18, lambda: timm.create_model("resnet18")]
)
@pytest.mark.slow
def test_resnet_is_int8_from_stem_to_classifier(build):
    quantized = checked(build().eval(), (3, 32, 32))
    body = ["Int8Conv", "Int8MaxPool", *["Int8Conv"] * 19, "Int8AdaptiveAvgPool"]
    assert [name.lower() for name in called(quantized)] == [
        name.lower() for name in ["Quantize", *body, "flatten", "Int8Linear"]
    ]
    assert fxq.summary(quantized).int8_mac_fraction == 1
    assert sum(t.nbytes for t in quantized.state_dict().values()) < 11.9e6  # with 0.1e6 of norms
    assert quantized.layer1[0].conv1.weight.shape == (64, 64, 3, 3)


@pytest.mark.parametrize("debug", [False, True])
def test_native_ops_run_unless_debugging(debug):
    quantized = fxq.convert_fx(calibrated(small_cnn()), debug=debug)
    with torch.profiler.profile() as profile:
        quantized(batch())
    native = {event.name for event in profile.events() if event.name.startswith("fxq::")}
    assert native == (
        set()
        if debug
        else {f"fxq::{op}" for op in ("bounded_qparams", "quantize", "conv", "max_pool", "linear")}
    )


@MODELS
def test_no_call_changes_its_model(build):
    model = build()
    before = copy.deepcopy(model.state_dict())
    prepared, x = calibrated(model), batch()
    observed = copy.deepcopy(prepared.state_dict())
    first, second = fxq.convert_fx(prepared), fxq.convert_fx(prepared)
    assert_same(first(x), second(x))
    assert_same(prepared.state_dict(), observed)
    prepared(x * 5)
    assert_same(first(x), second(x))
    assert not torch.equal(fxq.convert_fx(prepared)(x), first(x))
    fxq.fuse_fx(model)
    assert_same(model.state_dict(), before)
    assert all(parameter.requires_grad for parameter in model.parameters())


@MODELS
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_and_pickles(build, duplicate):
    prepared, x = calibrated(build()), batch()
    quantized = fxq.convert_fx(prepared)
    for other in (duplicate(quantized), fxq.convert_fx(duplicate(prepared))):
        assert_same(other(x), quantized(x))
        assert str(fxq.summary(other)) == str(fxq.summary(quantized))
        assert fxq.qconfig_map(other) == fxq.qconfig_map(quantized)
        assert not {t.data_ptr() for t in other.buffers()} & {
            t.data_ptr() for t in quantized.buffers()
        }


@pytest.mark.slow
def test_a_traced_model_loads_without_the_users_classes_or_torch_ao(tmp_path):
    model, x = module(lambda self, x: self.body(x), body=small_cnn()), batch()
    quantized = checked(model)
    torch.save((quantized, x, quantized(x)), tmp_path / "saved")
    code = (
        "import sys, torch; known = set(sys.modules);"
        "model, x, y = torch.load(sys.argv[1], weights_only=False);"
        "assert torch.equal(model(x), y); new = set(sys.modules) - known;"
        "assert not [m for m in new if m.startswith(('torch.ao', 'torchvision', 'timm'))]"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved"], check=True)


@MODELS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loading_a_state_dict_replaces_weights_and_scales(build, mode):
    with mode():
        x = batch()
        source, target = fxq.quantize(build(), [x * 3]), copy.deepcopy(fxq.quantize(build(), [x]))
        target(x)
        file = io.BytesIO()
        torch.save(source.state_dict(), file)
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same(target(x), source(x))


def test_packed_weights_go_with_the_model():
    gc.collect()
    before, quantized = _C.packed_count(), checked(small_cnn())
    gc.collect()
    quantized(batch())
    assert _C.packed_count() == before + 3
    del quantized
    gc.collect()
    assert _C.packed_count() == before


def test_threads_can_share_a_fresh_model():
    prepared, inputs = calibrated(small_cnn()), [batch(size=n) for n in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fxq.convert_fx(prepared), inputs))
    assert_same(results, list(map(fxq.convert_fx(prepared, debug=True), inputs)))


def one_input(self, x, negate=False):
    return self.fc(-x if negate else x)


def two_inputs(self, x, gain=None):
    return self.fc(x * gain)


@pytest.mark.parametrize(
    "forward, batches",
    [
        (one_input, lambda x: x.split(16)),
        (one_input, lambda x: iter(x.split(16))),
        (one_input, lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), 16)),
        (one_input, lambda x: DataLoader(TensorDataset(x), 16)),
        (one_input, lambda x: ({"x": part} for part in x.split(16))),
        (two_inputs, lambda x: [(part / 2, torch.tensor(2)) for part in x.split(16)]),
        (
            lambda self, inputs: self.fc(inputs["x"]),
            lambda x: [{"x": part} for part in x.split(16)],
        ),
    ],
)
def test_every_form_of_batch_reaches_the_observers(forward, batches):
    fc, x = linear(), batch(VECTOR, 64)
    expected = int8(fxq.quantize(chain(fc), [x], "static"), 0).input_grid
    assert_same(
        int8(fxq.quantize(module(forward, fc=fc), batches(x), "static"), "fc").input_grid, expected
    )


def test_a_forward_function_covers_other_batches():
    model, x = module(one_input, fc=linear()), batch(VECTOR, 64)
    quantized = fxq.quantize(
        model, [{"pixels": x}], forward=lambda m, b: m(b["pixels"], negate=True)
    )
    assert_quantized_like(quantized(x, negate=True), model(x, negate=True))
    assert not model._forward_pre_hooks


def test_nan_and_infinity_are_skipped_counted_and_reported_by_layer():
    model, x = chain(linear(), nn.ReLU(), linear()), batch(VECTOR, 64)
    spoiled = x.clone()
    spoiled[0, :2] = torch.tensor([math.nan, math.inf])
    with pytest.warns(fxq.FxqWarning, match="2 in the input of '0'; 16 in the output of '0'"):
        quantized = fxq.quantize(model, [x, spoiled])
    assert_quantized_like(quantized(x), model(x))
    assert "skipped 16 NaN or infinite values in the output of '0'" in str(fxq.summary(quantized))


def with_nan_weight():
    model = small_cnn()
    model[4].weight.data[0] = math.nan
    return model[4:]


@pytest.mark.parametrize(
    "action, error, message",
    [
        (
            lambda: fxq.convert_fx(prepare(small_cnn())),
            fxq.CalibrationError,
            "'0' saw no data.*fxq.calibrate",
        ),
        (lambda: fxq.convert_fx(prepare(Branching())), fxq.CalibrationError, "saw no data"),
        (lambda: fxq.quantize(small_cnn(), []), fxq.CalibrationError, "empty"),
        (lambda: fxq.quantize(small_cnn(), batch()), fxq.CalibrationError, r"pass \[batch\]"),
        (lambda: fxq.quantize(small_cnn(), [batch() * math.nan]), fxq.CalibrationError, "all NaN"),
        (
            lambda: fxq.quantize(small_cnn(), [batch()], "statc"),
            fxq.ConfigError,
            "Did you mean 'static'",
        ),
        (
            lambda: fxq.quantize(small_cnn(), [batch(), batch(VECTOR)]),
            RuntimeError,
            "calibration batch 1",
        ),
        (lambda: fxq.convert_fx(small_cnn()), fxq.ConfigError, "takes the result of prepare_fx"),
        (lambda: fxq.convert_fx(checked(small_cnn())), fxq.ConfigError, "already converted"),
        (
            lambda: fxq.convert_fx(calibrated(small_cnn()), engine="nativ"),
            fxq.ConfigError,
            "'native'",
        ),
        (lambda: prepare(prepare(small_cnn())), fxq.CaptureError, "already prepared"),
        (lambda: fxq.summary(small_cnn()), fxq.ConfigError, "takes the result of"),
    ],
)
def test_errors(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.filterwarnings("ignore::fxq.FxqWarning")
def test_a_nan_weight_is_an_error():
    with pytest.raises(fxq.CalibrationError, match="weight or bias of '4'"):
        fxq.quantize(with_nan_weight(), [batch((4, 4, 4))])


def test_a_model_with_nothing_to_quantize_warns():
    with pytest.warns(fxq.FxqWarning, match="Nothing in this model runs in int8"):
        fxq.quantize(nn.Tanh(), [batch()])


def test_summary_counts_work_in_and_out_of_graphs():
    def forward(self, x):
        for _ in range(3 if x.any() else 0):
            x = self.fc(x)
        return x @ self.matrix

    model = module(forward, fc=linear(), matrix=nn.Buffer(torch.randn(16, 16)))
    with pytest.warns(fxq.FxqWarning, match="Only 75% of this model's multiply-accumulates"):
        summary = fxq.summary(checked(model, VECTOR))
    assert summary.int8_mac_fraction == 0.75
    assert f"fc linear int8 static {kernels_of(fxq.engines()[0])} float 256 B 6,144" in rows_of(
        summary
    )


def test_summary_gives_each_layers_mode_engine_and_size():
    layers = {"depthwise": conv(groups=4), "plain": conv(), "flat": nn.Flatten()}
    layers |= {"rows": linear(256, 64), "nibbles": linear(64, 64), "kept": linear(64, 10)}
    mapping = fxq.get_default_qconfig_mapping().set_module_name("rows", fxq.default_dynamic_qconfig)
    mapping.set_module_name("nibbles", fxq.get_weight_only_qconfig(4)).set_module_name("kept", None)
    prepared = calibrated(nn.Sequential(OrderedDict(layers)), IMAGE, mapping)
    for engine in fxq.engines():
        assert rows_of(fxq.summary(fxq.convert_fx(prepared, engine=engine)))[1:6] == [
            "depthwise conv2d int8 static native uint8 36 B 18,432",
            f"plain conv2d int8 static {kernels_of(engine)} float 144 B 73,728",
            f"rows linear int8 dynamic {kernels_of(engine)} float 16.4 kB 131,072",
            "nibbles linear int4 weight-only native float 2.05 kB 32,768",
            "kept linear float float 2.56 kB 5,120 its qconfig is None",
        ]


@MODELS
def test_calibration_resumes_from_a_state_dict_and_survives_a_bad_batch(build):
    model, batches = build(), [batch() * size for size in (1, 9, 0.1, 3)]
    unbroken, interrupted, resumed = (prepare(model) for _ in range(3))
    fxq.calibrate(unbroken, batches)
    with pytest.raises(RuntimeError, match="calibration batch 2"):
        fxq.calibrate(interrupted, [*batches[:2], batches[0].long()])
    resumed.load_state_dict(interrupted.state_dict())
    for prepared in (interrupted, resumed):
        fxq.calibrate(prepared, batches[2:])
        assert_same(prepared.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(
    "forward, items",
    [
        (lambda self, x: self.conv(x), 2),
        (lambda self, x: self.conv(x.view(8, 4, 192, 192)), 8),
        (lambda self, x: self.conv(x) if len(x) > 2 else x, 8),
    ],
)
def test_two_items_stand_for_a_large_batch_only_if_all_traces(forward, items):
    model, x = module(forward, conv=nn.Conv2d(4, 4, 1)), torch.randn(8, 4, 192, 192)
    quantized = fxq.quantize(model, [x])
    assert f"{items * 16 * 192**2:,}" in str(fxq.summary(quantized))
    assert_quantized_like(quantized(x), model(x))
