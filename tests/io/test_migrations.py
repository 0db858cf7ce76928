"""What a release saved must open in every later one.

Run this file, with PYTHONPATH=tests/support, to add the current version's sample to tests/saved.
Never replace a released one.
"""

import functools
import importlib
import io
import lzma
import pickletools
import re
import zipfile
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import fxq
import released
from fxq import stored
from fxq.io.migrations import pickles
from fxq.runtime.state import state_of
from helpers import linear, module, own_class, sqnr

FOLDER = Path(__file__).parents[1] / "saved"


def float_model():
    """Only stock modules, so that the samples depend on no class of the tests."""
    unit = nn.Sequential(
        nn.Conv2d(4, 4, 3, groups=4), nn.Hardswish(), nn.ConvTranspose2d(4, 4, 2, 2)
    )
    first = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    resize = nn.ZeroPad2d(1), nn.UpsamplingBilinear2d(7), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*first, unit, *resize, nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 3))


def prepared_with(prepare, x):
    ports = {"input_quantized_idxs": [0], "output_quantized_idxs": [0]}
    custom = {"standalone_module_name": [("4", None, None, ports, None)]}
    learned = fxq.QConfig(fxq.LearnableFakeQuantize, fxq.LearnableFakeQuantize)
    rules = [("10", learned), ("11", fxq.default_dynamic_qconfig)]
    mapping = {"": fxq.default_qconfig, "module_name": rules}
    prepared = prepare(float_model(), mapping, (x,), custom)
    prepared(x)
    return prepared


def language_models(ids):
    """Embeddings, tied weights and a recurrent layer, without calibration."""
    model = nn.Sequential(
        nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 20), nn.GRU(20, 32)
    )
    model[2].weight, model.generate = model[0].weight, None
    models = {mode: fxq.quantize(model, [ids], mode) for mode in ("dynamic", "weight_only")}
    return {**models, "4 bits": fxq.quantize(model, [ids], "weight_only", weight_bits=4)}


def make_sample():
    x = torch.randn(4, 3, 8, 8)
    partly_traced = float_model()
    partly_traced.generate = None
    prepared = {p.__name__: prepared_with(p, x) for p in (fxq.prepare_fx, fxq.prepare_qat_fx)}
    converted = {
        "traced": fxq.convert_fx(prepared["prepare_fx"]),
        "partly": fxq.quantize(partly_traced, [x]),
    }
    outputs = {name: model(x) for name, model in converted.items()}
    outputs |= {name: fxq.convert_fx(model)(x) for name, model in prepared.items()}
    ids = torch.randint(20, (5, 3))
    language = [(model, ids, model(ids)[0]) for model in language_models(ids).values()]
    return {
        "x": x,
        "language": language,
        "prepared": prepared,
        "converted": converted,
        "outputs": outputs,
    }


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pt")), ids=lambda path: path.stem)
def test_a_released_sample_still_opens_and_gives_its_outputs(path):
    sample = torch.load(path, weights_only=False)
    x, outputs = sample["x"], sample["outputs"]
    for name, model in sample["converted"].items():
        assert torch.equal(model(x), outputs[name]) and fxq.summary(model).int8_mac_fraction == 1
    for model, ids, output in sample["language"]:
        assert torch.equal(model(ids)[0], output) and fxq.summary(model).int8_mac_fraction == 1
    for name, model in sample["prepared"].items():
        torch.testing.assert_close(fxq.convert_fx(model)(x), outputs[name], rtol=0, atol=0.02)
    trained, resumed = sample["prepared"]["prepare_qat_fx"], prepared_with(fxq.prepare_qat_fx, x)
    resumed.load_state_dict(trained.state_dict())
    for model in (resumed, trained):  # the sample's own graph does not round a dynamic input
        model.train()(2 * x)
    assert torch.equal(fxq.convert_fx(resumed)(x), fxq.convert_fx(trained)(x))
    fresh = fxq.convert_fx(prepared_with(fxq.prepare_fx, x))
    fresh.load_state_dict(sample["converted"]["traced"].state_dict())
    assert torch.equal(fresh(x), outputs["traced"])


def test_this_version_has_a_sample():
    assert (FOLDER / f"{fxq.__version__}.pt").exists()


# ---- Every class that the first release could pickle


def opened(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@functools.cache
def every_class():
    return opened(lzma.decompress((FOLDER / "0.1.0-every-class.xz").read_bytes()))


def assert_as_released(got, want, floor=45):
    """Float ops may round differently on another CPU, which can move a value by a step."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype) and sqnr(got, want) > floor


def words_of(summary):
    """Less the engine, which is the machine's."""
    return re.sub("native|fbgemm|qnnpack", "", str(summary)).split()


@pytest.mark.parametrize("key", list(every_class()["models"]), ids="-".join)
@pytest.mark.filterwarnings("ignore:(Only|Nothing):fxq.FxqWarning")
def test_a_pickle_opens_whole_and_can_be_stored_again(key):
    entry = every_class()["models"][key]
    torch.save(opened(entry["pickle"]), again := io.BytesIO())
    for model in (opened(entry["pickle"]), opened(again.getvalue())):
        if "converted" in entry:
            converted = released.STAGES["converted"](model)
            assert_as_released(released.output_of(converted, entry["input"]), entry["converted"])
        if entry.get("summary"):
            assert words_of(fxq.summary(model)) == words_of(entry["summary"])
        assert_as_released(released.output_of(model, entry["input"]), entry["output"])


@pytest.mark.parametrize("stage", released.STAGES)
@pytest.mark.parametrize("name", released.CASES)
@pytest.mark.filterwarnings("ignore:(Only|Nothing):fxq.FxqWarning")
def test_a_state_dict_loads_into_a_new_model_and_an_unpickled_one(name, stage):
    entry, case = every_class()["models"][name, stage], released.CASES[name]
    # That release's prepared state holds no choices of the techniques, so those are made again.
    fresh = released.STAGES[stage](case.prepared(1 if case.techniques else 1.1))
    for model in (fresh, opened(entry["pickle"])):
        model.load_state_dict(opened(entry["state"]))
        floor = 40 if model is fresh else 45  # before a depthwise conv, it rounds in fewer places
        assert_as_released(released.output_of(model, entry["input"]), entry["output"], floor)


def test_configs_and_results_open():
    objects, x = opened(every_class()["objects"]), released.rows(64)
    configs = (objects["mapping"], (x,), objects["custom"][0], objects["backend"])
    fxq.calibrate(prepared := fxq.prepare_fx(released.mlp(), *configs), [x])
    assert fxq.summary(fxq.convert_fx(prepared, objects["custom"][1])).int8_mac_fraction == 1
    assert "100.0% of MACs" in str(objects["summary"]) and objects["summary"].output_error is None
    assert (
        "error alone" in str(objects["comparison"]) and objects["tuned"].model(x).shape == x.shape
    )


def names_in(value):
    """The classes and functions of fxq's that its pickle refers to."""
    torch.save(value, file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = (name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL")
    return {name for name in names if name.startswith("fxq.")}


@pytest.mark.parametrize("name", ["tuned", "4 bits", "functional", "ports"])
def test_a_models_state_is_stored_as_plain_data(name):
    """Only the user's own qconfigs keep their classes."""
    state = state_of(released.CASES[name].prepared())
    graph = state_of(state.view) if state.view is not None else state
    records = (state.scope, state.model_plan, graph.plan, graph.outline)
    others = {n for n in names_in(records) if not n.startswith(("fxq.observers.", "fxq.config."))}
    assert others == {"fxq.stored restore"}


def test_a_pickle_names_no_weight_format():
    model = released.STAGES["converted"](released.CASES["4 bits"].prepared())
    assert not [name for name in names_in(model) if name.startswith("fxq.formats")]


def test_a_pickle_from_a_newer_release_says_so(monkeypatch):
    model = released.CASES["norm first"].prepared()
    with monkeypatch.context() as newer:
        newer.setattr(stored, "VERSION", stored.VERSION + 1)
        torch.save(model, file := io.BytesIO())
    with pytest.raises(fxq.FileError, match="from a newer fxq"):
        opened(file.getvalue())


def test_every_row_of_the_table_leads_somewhere():
    for old, homes in pickles._MOVED.items():
        for entry in " ".join(homes.values()).split():
            assert callable(getattr(importlib.import_module(old), entry.partition(":")[0]))


# ---- Depthwise convs had one range for their input, and gates were rounded


def mobile_models(x):
    excite = torchvision.ops.SqueezeExcitation(8, 4)
    depthwise = nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.SiLU()
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.SiLU(), *depthwise, excite, nn.Conv2d(8, 4, 1))
    prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), (x,))
    trained = fxq.prepare_qat_fx(model, fxq.get_default_qat_qconfig_mapping(), (x,))
    prepared(x), trained.train()(x)
    return {"prepared": prepared, "trained": trained, "converted": fxq.convert_fx(prepared)}


def output_of(name, model, x):
    return (model if name == "converted" else fxq.convert_fx(model))(x)


def depthwise_states():
    models = mobile_models(x := torch.randn(8, 3, 8, 8))
    return x, {name: (m.state_dict(), output_of(name, m, x)) for name, m in models.items()}


@pytest.mark.parametrize("name", ["prepared", "trained", "converted"])
def test_a_state_with_one_range_loads_into_a_range_for_each_channel(name):
    x, saved = torch.load(FOLDER / "0.1.0-depthwise.states")  # `depthwise_states` of that release
    model, (state, output) = mobile_models(3 * x)[name], saved[name]
    model.load_state_dict(state)
    with torch.no_grad():
        assert sqnr(output_of(name, model, x), output) > 35  # it rounds in fewer places


def test_a_state_in_which_an_idle_layer_is_float():
    model = own_class(module(lambda self, x: self.used(x), used=linear(), idle=linear()))
    quantized, other = fxq.quantize(model, [x := torch.randn(64, 16)], "static"), linear()
    state = {k: v for k, v in quantized.state_dict().items() if not k.startswith("idle.")}
    quantized.load_state_dict(state | other.state_dict(prefix="idle."))
    with torch.no_grad():
        assert sqnr(quantized.idle(x), other(x)) > 35


if __name__ == "__main__":
    with (FOLDER / f"{fxq.__version__}.pt").open("xb") as file, torch.no_grad():
        torch.save(make_sample(), file)
