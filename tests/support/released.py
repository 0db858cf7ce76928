"""One of each thing that a user can pickle, written with the first release's API.

saved/0.1.0-every-class.xz is what that release made of them, so add cases and never change one.
To write it again, install commit 1e0b0fd and run, in this folder: python -m released FILE
"""

import io
import lzma
import sys
import tempfile
import warnings
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fxq
from fxq.testing import NodeSpec, QuantType
from helpers import batch, chain, conv, linear, norm, own_class, small_cnn
from shippable import Block, Branching, EveryOp, NormFirst, Speller, tokens, with_outliers

STATIC, QAT = fxq.default_qconfig, fxq.get_default_qat_qconfig()
DYNAMIC, FOUR_BITS = fxq.default_dynamic_qconfig, fxq.get_weight_only_qconfig(4)
LEARNED = fxq.QConfig(
    fxq.LearnableFakeQuantize,
    fxq.LearnableFakeQuantize.with_args(qscheme="per_channel_symmetric"),
)
TECHNIQUES = (fxq.equalize, fxq.smooth, fxq.search_ranges, fxq.compensate, fxq.correct_bias)


class Computed(nn.Module):
    """A weight that changes on each call, an output size, and products with a parameter."""

    def __init__(self):
        super().__init__()
        self.kernel, self.up = nn.Parameter(torch.randn(4, 4, 1, 1)), nn.ConvTranspose2d(4, 4, 2, 2)
        self.matrix = nn.Parameter(torch.randn(17, 8))

    def forward(self, x):
        y = F.conv2d(x, self.kernel * (1 + x.abs().mean()))
        return self.up(y, output_size=(17, 17)) @ self.matrix


class Guarded(nn.Module):
    """Its graph checks each kind of argument."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm = linear(8, 8), norm(8, nn.BatchNorm1d)

    def forward(self, parts, gain=2.0, flag=True, **more):
        a, b = parts
        y = self.norm(self.fc(a.to(b.dtype) + b)) * gain
        return y if flag else -y


class Functional(nn.Module):
    """Python code picks experts, and convolves and looks up with parameters of its own."""

    def __init__(self):
        super().__init__()
        self.stack, self.table = nn.Parameter(torch.randn(2, 8, 8)), nn.Embedding(4, 8)
        self.kernel = nn.Parameter(torch.randn(4, 4, 3, 3))

    def forward(self, x):
        x = F.conv2d(x if x.numel() else -x, self.kernel, padding=1)
        offset = F.embedding(torch.tensor([1]), self.table.weight)
        return sum(F.linear(x, self.stack[i]) for i in range(2)) + offset

    def save_pretrained(self, folder):
        pass


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc, self.gru = conv(), linear(4, 8), nn.GRU(8, 8)

    def forward(self, x):
        return self.gru(self.fc(self.conv(x).mean((2, 3))))[0]


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class OwnObserver(fxq.ObserverBase):
    def __init__(self):
        super().__init__()
        self.peak = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        self.peak.copy_(self.peak.maximum(x.detach().abs().max()))
        return x

    def calculate_qparams(self):
        return self.peak / 127, torch.tensor([128])


class Observed(nn.Module):
    @classmethod
    def from_float(cls, block):
        observed = cls()
        observed.block = block
        return observed

    from_observed = classmethod(lambda cls, observed: cls.from_float(observed.block))

    def forward(self, x):
        return self.block(x)


def rows(size):
    return batch((8,), size)


def pairs(size):
    return [rows(size), rows(size)]


def mlp():
    return chain(linear(8, 32), norm(32, nn.BatchNorm1d), nn.GELU(), linear(32, 8))


def resizing():
    upsample = nn.UpsamplingBilinear2d(7)
    return chain(conv(), NormThenRelu(4), upsample, conv(), norm(), nn.Dropout(), nn.ReLU(), conv())


def around_a_block():
    return chain(conv(), Block(), conv())


def kept(build):
    return lambda: own_class(build())


@dataclass
class Case:
    build: object
    data: object = lambda size: batch(size=size)
    qconfig: object = STATIC
    custom: dict = field(default_factory=dict)
    techniques: tuple = ()
    trains: bool = False

    def model(self):
        torch.manual_seed(0)
        return self.build().eval()

    def prepared(self, gain=1):
        """With another `gain` it has other ranges and weights."""
        model, x = self.model(), self.data(128)
        for parameter in model.parameters():
            parameter.data *= gain
        prepare = fxq.prepare_qat_fx if self.trains else fxq.prepare_fx
        prepared = prepare(model, {"": self.qconfig}, (x,), self.custom)
        for technique in self.techniques:
            technique(prepared, [(x,)])
        fxq.calibrate(prepared, [(x,)])
        return prepared.apply(fxq.freeze_bn_stats) if self.trains else prepared


_PORTS = {"input_quantized_idxs": [0], "output_quantized_idxs": [0]}
_CUSTOM = {"static": {Block: Observed}}
_AVERAGED = fxq.QConfig(fxq.MovingAverageMinMaxObserver, fxq.MovingAveragePerChannelMinMaxObserver)
_MIN_MAX = STATIC._replace(activation=fxq.MinMaxObserver)
CASES = {
    "every op": Case(EveryOp),
    "norm first": Case(NormFirst),
    "installed": Case(kept(small_cnn), qconfig=_AVERAGED),
    "partly traced": Case(Branching),
    "computed": Case(Computed),
    "averaging": Case(Averaging),
    "guarded": Case(Guarded, pairs),
    "functional": Case(Functional),
    "ports": Case(around_a_block, custom={"standalone_module_name": [("1", None, None, _PORTS)]}),
    "custom": Case(around_a_block, custom={"float_to_observed_custom_module_class": _CUSTOM}),
    "own observer": Case(mlp, rows, fxq.QConfig(OwnObserver, fxq.MinMaxObserver)),
    "tuned": Case(with_outliers, qconfig=_MIN_MAX, techniques=TECHNIQUES),
    "dynamic": Case(Speller, tokens, DYNAMIC, techniques=TECHNIQUES),
    "smoothed": Case(with_outliers, qconfig=DYNAMIC, techniques=TECHNIQUES),
    "8 bits": Case(kept(Speller), tokens, fxq.get_weight_only_qconfig()),
    "4 bits": Case(Speller, tokens, FOUR_BITS, techniques=TECHNIQUES),
    "trained": Case(resizing, qconfig=QAT, trains=True),
    "learned": Case(kept(small_cnn), qconfig=LEARNED, trains=True),
}  # fmt: skip
_CONVERT = {"observed_to_quantized_custom_module_class": {"static": {Observed: Observed}}}
STAGES = {
    "prepared": lambda prepared: prepared,
    "converted": lambda prepared: fxq.convert_fx(prepared, _CONVERT),
    "reference": lambda prepared: fxq.convert_to_reference_fx(prepared, _CONVERT),
}


def output_of(model, x):
    with torch.no_grad():
        return tree_leaves(model(x))[0].clone()


def other_models():
    """Those that no `Case` leads to, each with an input."""
    x, model = rows(8), mlp()
    with tempfile.TemporaryDirectory() as folder:
        fxq.save(fxq.quantize(own_class(mlp()), [x], "static"), f"{folder}/model")
        loaded = fxq.load(f"{folder}/model", own_class(mlp()))
    return {
        "loaded": (loaded, x),
        "fused": (fxq.fuse_fx(model), x),
        "fused, installed": (fxq.fuse_fx(own_class(small_cnn())), batch()),
        "debug": (fxq.convert_fx(CASES["every op"].prepared(), debug=True), batch() / 2),
        "deferred": (fxq.Quantizer().prepare(model, {"": STATIC}), x),
    }


def other_objects():
    """Configs, and what the verbs return besides models."""
    x, model = rows(8), mlp()
    quantized = fxq.quantize(model, [x], "static")
    custom = fxq.PrepareCustomConfig().set_standalone_module_name("0")
    half = torch.ao.quantization.float16_dynamic_qconfig
    return {
        "mapping": fxq.get_default_qconfig_mapping().set_object_type(nn.GRU, half),
        "backend": fxq.get_native_backend_config(),
        "custom": (custom, fxq.ConvertCustomConfig()),
        "summary": fxq.summary(quantized),
        "comparison": fxq.compare(model, quantized, [x]),
        "tuned": fxq.autotune(model, [x], lambda _: 0.0),
        "others": (fxq.Quantizer(), NodeSpec.call_method("relu"), QuantType.QAT, fxq.FileError()),
    }


def _saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _entry(model, x, is_prepared):
    entry = {"pickle": _saved(model), "input": x}
    if is_prepared:
        entry["converted"] = output_of(STAGES["converted"](model), x)
    if not hasattr(model, "float_model"):  # a deferred model has neither yet
        entry |= {"state": _saved(model.state_dict())}
        entry |= {"summary": "" if is_prepared is None else str(fxq.summary(model))}
    return entry | {"output": output_of(model, x)}


def write_sample(path):
    models = {}
    for name, case in CASES.items():
        for stage, make in STAGES.items():
            model = make(case.prepared())
            torch.manual_seed(0), case.model()
            x = case.data(128)  # that of calibration
            count = 1 if name == "functional" else 4  # its conv now has a range for each item
            x = [part[:count].clone() for part in x] if isinstance(x, list) else x[:count].clone()
            models[name, stage] = _entry(model, x, stage == "prepared")
    for name, (model, x) in other_models().items():
        models[name, ""] = _entry(model, x, None)
    with lzma.open(path, "xb") as file:
        file.write(_saved({"models": models, "objects": _saved(other_objects())}))


if __name__ == "__main__":
    import released  # so that the pickles name these classes by a module that the tests have

    warnings.simplefilter("ignore")
    released.write_sample(sys.argv[1])
