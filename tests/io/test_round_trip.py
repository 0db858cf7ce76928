"""fxq.load gives back what fxq.save was given."""

import copy
import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import fx, nn

import fxq
from fxq.io import kinds
from helpers import (
    VECTOR,
    assert_same,
    batch,
    chain,
    conv,
    float_weights,
    int8,
    linear,
    module,
    reloaded,
    small_cnn,
)
from shippable import CASES, EveryOp, Pair

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_any_float_model_and_any_engine_give_the_same_bits(case, tmp_path):
    quantized, x, path = case.quantized(), case.data(size=3), tmp_path / "model"
    fxq.save(quantized, path)
    with torch.device("meta"):
        hollow = case.build()
    loaded = [fxq.load(path, case.build(), engine=engine) for engine in fxq.engines()]
    for model in (*loaded, fxq.load(path, hollow), fxq.load(path, hollow, debug=True)):
        assert_same(model(x), quantized(x))
        assert_same(model.state_dict(), quantized.state_dict())
    assert str(fxq.summary(loaded[0])) == str(fxq.summary(quantized))
    assert all(parameter.is_meta for parameter in hollow.parameters())


@each_case
@pytest.mark.slow
def test_a_loaded_model_can_be_copied_and_saved_again(case):
    quantized, x = case.quantized(), case.data(size=3)
    loaded = reloaded(quantized, case.build())
    copies = copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))
    for model in (*copies, reloaded(loaded, case.build())):
        assert_same(model(x), quantized(x))
    other = case.quantized()
    loaded.load_state_dict(other.state_dict())  # after it has packed its weights
    assert_same(loaded(x), other(x))


@pytest.mark.slow
def test_a_new_process_needs_no_tracer(tmp_path, request):
    wanted = {}
    for name, case in CASES.items():
        quantized, x = case.quantized(), case.data(size=2)
        fxq.save(quantized, tmp_path / name)
        wanted[name] = (x, quantized(x)[0])
    torch.save(wanted, tmp_path / "wanted")
    code = f"""
import sys; sys.path.append({str(request.path.parents[1] / "support")!r})
import fxq, torch, shippable
torch.fx.Tracer.trace = None
for name, (x, y) in torch.load("wanted").items():
    assert torch.equal(fxq.load(name, shippable.CASES[name].build())(x)[0], y), name
    print(name)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert result.stdout.decode().split() == list(CASES), result.stderr.decode()


def test_fxqs_modules_come_back_with_every_attribute():
    seen = set()
    for case in CASES.values():
        quantized = case.quantized()
        loaded = reloaded(quantized, case.build())
        for path, own in quantized.named_modules():
            if kinds.is_own(own):
                seen.add(type(own))
                public = {name: value for name, value in vars(own).items() if name[0] != "_"}
                assert {k: getattr(loaded.get_submodule(path), k) for k in public} == public
    assert len(seen) >= 17


def test_the_file_is_plain_safetensors_and_the_same_for_every_engine(tmp_path):
    prepared = fxq.prepare_fx(small_cnn(), fxq.get_default_qconfig_mapping(), (batch(),))
    prepared(batch())
    found = set()
    for engine in fxq.engines():
        fxq.save(quantized := fxq.convert_fx(prepared, engine=engine), tmp_path / engine)
        with safetensors.safe_open(tmp_path / engine, "pt") as file:
            found.add(file.metadata()["fxq.sha256"])
            key = "6._fxq._6_.weight_int8"
            assert_same(file.get_tensor(key), quantized.state_dict()[key])
    assert len(found) == 1


def test_tied_weights_are_stored_once_and_stay_tied(tmp_path):
    case = CASES["8_bits"]
    fxq.save(case.quantized(), tmp_path / "model")
    stored = safetensors.torch.load_file(tmp_path / "model")
    assert sum(tensor.shape == (20, 32) for tensor in stored.values()) == 1
    loaded = fxq.load(tmp_path / "model", case.build())
    assert (
        int8(loaded, "out").weight_int8.data_ptr() == int8(loaded, "embed").weight_int8.data_ptr()
    )
    assert all(parameter.dim() == 1 for parameter in float_weights(loaded))


def test_a_loaded_model_outlives_its_file_and_leaves_the_float_model_alone(tmp_path):
    case, x, path = CASES["partly_traced"], batch(), tmp_path / "model"
    quantized, model = case.quantized(), case.build().eval()
    before = model(x)
    fxq.save(quantized, path)
    loaded = fxq.load(path, model)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(loaded(x), quantized(x))
    assert_same(model(x), before)


def test_a_graph_keeps_its_output_class_and_its_checks():
    def forward(self, x, doubled=False):
        return Pair(self.fc(x), x * 2 if doubled else x)

    model = module(forward, fc=linear())
    loaded = reloaded(fxq.quantize(model, [x := batch(VECTOR)]), model)
    assert isinstance(loaded, fx.GraphModule) and type(loaded(x)) is Pair
    assert_same(loaded(x, True)[1], x * 2)


def test_a_unit_keeps_its_ports():
    quantized = CASES["standalone"].quantized()
    unit = reloaded(quantized, CASES["standalone"].build()).get_submodule("1")
    assert unit.input_qparams(0) == quantized.get_submodule("1").input_qparams(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_dtype_is_that_of_the_file(dtype):
    case = CASES["partly_traced"]
    quantized = fxq.quantize(case.build().eval().to(dtype), [x := batch().to(dtype)])
    assert_same(reloaded(quantized, case.build())(x), quantized(x))


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: chain(conv(4, 8), nn.ReLU()), r"the weight of '0' is \[8, 4, 3, 3\] here"),
        (lambda: chain(conv(stride=2), nn.ReLU()), r"'0' has stride=\(2, 2\) here"),
        (lambda: chain(conv(), nn.GELU()), "'1' is a GELU here, and a ReLU in the file"),
        (lambda: chain(conv()), "'1' is absent here"),
        (lambda: chain(conv(), nn.ReLU(), conv()), "'2' is a Conv2d here, and absent in the file"),
        (EveryOp, "the model is a EveryOp here, and a Sequential"),
    ],
)
def test_another_architecture_is_named(other, message):
    quantized = fxq.quantize(chain(conv(), nn.ReLU()), [batch()])
    with pytest.raises(fxq.FileError, match=f"another architecture: .*{message}"):
        reloaded(quantized, other())


def test_another_setting_is_restored_with_a_warning():
    case, x = CASES["partly_traced"], batch()
    quantized, other = case.quantized(), case.build()
    other.gain = 3.0
    with pytest.warns(fxq.FxqWarning, match="gain=3.0 here, and 0.5 in the file"):
        assert_same(reloaded(quantized, other)(x), quantized(x))


def test_a_missing_hook_gives_a_warning():
    model = chain(linear(), linear(), nn.Tanh())
    model[2].register_forward_hook(lambda layer, args, y: -y)
    quantized = fxq.quantize(model, [batch(VECTOR)])
    with pytest.warns(fxq.FxqWarning, match="'2' has 0 hooks here, and had 1"):
        reloaded(quantized, chain(linear(), linear(), nn.Tanh()))


@fx.wrap
def halved(x):
    return x / 2 if x.sum() > 0 else x


def test_a_wrapped_function_is_found_in_the_models_own_code():
    model = module(lambda self, x: halved(self.fc(x)), fc=linear())
    quantized, x = fxq.quantize(model, [batch(VECTOR)]), batch(VECTOR)
    assert_same(reloaded(quantized, model)(x), quantized(x))


def test_a_class_that_the_model_does_not_name_has_to_be_trusted():
    class Result(Pair):
        pass

    model = module(lambda self, x: self.kinds[0](self.fc(x), x), fc=linear(), kinds=[Result])
    quantized = fxq.quantize(model, [batch(VECTOR)])
    with pytest.raises(fxq.FileError, match=r"Result.*trusted=\["):
        reloaded(quantized, model)
    assert type(reloaded(quantized, model, trusted=[Result])(batch(VECTOR))) is Result


def test_only_converted_models_are_saved(tmp_path):
    prepared = fxq.prepare_fx(small_cnn(), fxq.get_default_qconfig_mapping(), (batch(),))
    prepared(batch())
    refused = {
        "not a Sequential": small_cnn(),
        "state_dict": prepared,
        "not a reference model": fxq.convert_to_reference_fx(prepared),
    }
    for message, model in refused.items():
        with pytest.raises(fxq.ConfigError, match=message):
            fxq.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
