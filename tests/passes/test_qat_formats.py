"""Training simulates every format that convert produces, and can start from calibration."""

import copy

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fxq
from checkpoints import TOKENS, built
from helpers import assert_same, batch, chain, conv, in_python, linear, module, norm, sqnr
from shippable import with_outliers

IDS = TOKENS[0]["input_ids"]
FORMATS = {
    "4 bits": fxq.get_weight_only_qconfig(4, 32),
    "4 bits, symmetric": fxq.get_weight_only_qconfig(4, 32, symmetric=True),
    "8 bits": fxq.get_weight_only_qconfig(8),
    "dynamic": fxq.default_dynamic_qconfig,
}
DEFAULT = fxq.get_default_qat_qconfig_mapping()


def tuned(model, steps=2, x=IDS):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        y = model(x)
        (getattr(y, "logits", y) - 1).square().mean().backward()
        optimizer.step()
    return model.eval()


def closeness(a, b):
    """Of the typical row, since a value on the edge of a step may round either way."""
    errors = (a - b).flatten(0, -2).norm(dim=1) / b.flatten(0, -2).norm(dim=1)
    return -20 * float(errors.median().clamp(min=1e-9).log10())


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 128}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


MODELS = {
    "tied": lambda: built("Llama", tie_word_embeddings=True),
    "inputs first": gpt2,
    "grouped experts": lambda: built("Mixtral"),
    "indexed experts": lambda: built("Mixtral", experts_implementation="eager"),
    "batched experts": lambda: built("Llama4"),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_convert_gives_what_was_trained(name, format):
    model = MODELS[name]()
    prepared = tuned(fxq.prepare_qat_fx(model, {"": FORMATS[format]}, (IDS,)))
    assert all(p.grad is not None for p in prepared.parameters())
    quantized = fxq.convert_fx(prepared)
    with torch.no_grad():
        got, simulated = quantized(IDS).logits, prepared(IDS).logits
        unrounded = prepared.apply(fxq.disable_fake_quant)(IDS).logits
    assert closeness(got, simulated) > max(65, closeness(got, unrounded) + 20)
    assert not [name for name, p in quantized.named_parameters() if p.dim() > 1]


@pytest.mark.parametrize("format", FORMATS)
def test_the_stored_weights_are_those_that_training_used(format):
    prepared = tuned(fxq.prepare_qat_fx(built("Llama"), {"": FORMATS[format]}, (IDS,)))
    used, mlp = [], prepared.model.layers[0].mlp
    (quantizer,) = (m for path, m in mlp.named_modules() if path.endswith("up_proj_weight"))
    with quantizer.register_forward_hook(lambda _, __, result: used.append(result[0].detach())):
        prepared(IDS)
    assert_same(fxq.convert_fx(prepared).model.layers[0].mlp.up_proj.weight.clone(), used[0])


def uses_its_weight(self, x):
    return F.linear(self.inner(x).tanh(), self.inner.weight) @ self.matrix.t()


@pytest.mark.parametrize("keep", [in_python, lambda model: model])
def test_a_weight_that_python_code_uses_is_rounded(keep):
    inner = in_python(
        module(uses_its_weight, inner=linear(), matrix=nn.Parameter(torch.randn(16, 16)))
    )
    model, x = keep(chain(linear(), inner)), batch((16,), 32)
    prepared = tuned(fxq.prepare_qat_fx(model, {"": fxq.get_weight_only_qconfig(4, 8)}, (x,)), 1, x)
    for each in (prepared, copy.deepcopy(prepared)):
        assert closeness(fxq.convert_fx(each)(x), each(x)) > 70
    with pytest.raises(RuntimeError):
        prepared[1](x[:, :3])
    assert not torch._C._len_torch_function_stack()


def test_recurrent_weights_are_rounded():
    model = module(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(32, 32, 2))
    x = torch.randn(5, 3, 32)
    prepared = tuned(fxq.prepare_qat_fx(model, {"": FORMATS["4 bits"]}, (x,)), 1, x)
    assert (
        closeness(fxq.convert_fx(prepared)(x), prepared(x)) > 60 > closeness(model(x), prepared(x))
    )


def test_a_table_with_sparse_gradients_stays_in_float():
    prepared = fxq.prepare_qat_fx(
        chain(nn.Embedding(128, 16, sparse=True), linear()), DEFAULT, (IDS,)
    )
    assert tuned(prepared)[0].weight.grad.is_sparse
    assert type(fxq.convert_fx(prepared)[0].weight) is nn.Parameter


# ---- From calibration


def separable():
    depthwise = conv(groups=4), norm(), nn.Hardswish()
    return chain(conv(), norm(), nn.ReLU(), *depthwise, nn.Conv2d(4, 4, 1), nn.Dropout(0.1))


def images():
    return [batch(size=32) for _ in range(3)]


CALIBRATED = {
    "norms": (separable, images, {"mode": "static"}),
    "equalized": (with_outliers, images, {"mode": "static"}),
    "auto": (MODELS["tied"], lambda: TOKENS, {}),
    "dynamic": (MODELS["grouped experts"], lambda: TOKENS, {"mode": "dynamic"}),
    "4 bits": (MODELS["tied"], lambda: TOKENS, {"weight_bits": 4}),
    "4-bit experts": (MODELS["batched experts"], lambda: TOKENS, {"weight_bits": 4}),
}


@pytest.mark.filterwarnings("ignore:4-bit weights need")
@pytest.mark.parametrize("name", CALIBRATED)
def test_training_starts_where_calibration_ended(name):
    make, data, options = CALIBRATED[name]
    model, data = make().eval(), data()
    x, logits = (IDS, lambda y: y.logits) if data is TOKENS else (data[0], lambda y: y)
    has_biases = data is not TOKENS  # in which a correction can be kept
    calibrated = fxq.quantize(model, data, convert=False, correct_bias=has_biases, **options)
    before = copy.deepcopy(calibrated.state_dict())
    prepared = fxq.prepare_qat_fx(calibrated, DEFAULT, (x,))
    assert_same(calibrated.state_dict(), before)
    assert dict(prepared.named_parameters()).keys() == dict(model.named_parameters()).keys()
    with torch.no_grad():
        wanted = logits(fxq.convert_fx(calibrated)(x))
        for start in (prepared, fxq.convert_fx(prepared)):
            assert closeness(logits(start(x)), wanted) > closeness(logits(model(x)), wanted) + 10
    tuned(prepared, 2, x)
    resumed = fxq.prepare_qat_fx(calibrated, DEFAULT, (x,))
    resumed.load_state_dict(prepared.state_dict())
    with torch.no_grad():
        assert closeness(logits(fxq.convert_fx(resumed)(x)), logits(prepared(x))) > 60


def test_what_calibration_chose_loads_into_a_model_that_began_from_float():
    model, data = with_outliers().eval(), images()
    calibrated = fxq.quantize(model, data, "static", convert=False)
    warm, cold = (fxq.prepare_qat_fx(m, DEFAULT, (data[0],)) for m in (calibrated, model))
    assert any(key.endswith("factors") for key in warm.state_dict())
    cold.load_state_dict(warm.state_dict())
    assert_same(cold(data[0]), warm(data[0]))
    warm.load_state_dict(model.state_dict())  # other weights, to which none of that applies
    assert not any(key.endswith(("factors", "held_scale")) for key in warm.state_dict())


def test_a_converted_or_trained_model_is_no_start():
    x = batch()
    for start, advice in (
        (fxq.quantize(separable().eval(), [x]), "convert=False"),
        (fxq.prepare_qat_fx(separable(), DEFAULT, (x,)), "already prepared for training"),
    ):
        with pytest.raises(fxq.CaptureError, match=advice):
            fxq.prepare_qat_fx(start, DEFAULT, (x,))


# ---- Going out


@pytest.mark.parametrize("format", FORMATS)
def test_a_trained_model_goes_out_in_both_formats(format, tmp_path):
    model = built("Llama", tie_word_embeddings=True, attention_bias=True)
    quantized = fxq.convert_fx(tuned(fxq.prepare_qat_fx(model, {"": FORMATS[format]}, (IDS,))))
    wanted = quantized(IDS).logits
    quantized.save_pretrained(tmp_path / "own")
    quantized.save_pretrained(tmp_path / "served", format="compressed-tensors")
    own, served = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / at) for at in ("own", "served")
    )
    assert_same(own(IDS).logits, wanted)
    assert sqnr(served(IDS).logits, wanted) > (30 if format == "dynamic" else 65)
    assert served.config.quantization_config.quant_method == "compressed-tensors"
    with pytest.raises(fxq.FileError, match="already has"):
        quantized.save_pretrained(tmp_path / "own", format="compressed-tensors")


@pytest.mark.parametrize("mode, problem", [("static", "is static"), ("dynamic", "smooth=False")])
def test_what_compressed_tensors_cannot_hold_is_refused(mode, problem, tmp_path):
    quantized = fxq.quantize(built("Llama"), TOKENS, mode)
    with pytest.raises(fxq.ConfigError, match=problem):
        quantized.save_pretrained(tmp_path / "out", format="compressed-tensors")
    assert not (tmp_path / "out").exists()


def with_a_matrix(forward):
    model = in_python(module(forward, matrix=nn.Parameter(torch.randn(16, 16))))
    x = batch((16,)).requires_grad_()
    return fxq.prepare_qat_fx(model, {"": fxq.get_weight_only_qconfig(4, 8)}, (x,)), x


def test_a_functional_weight_is_rounded_in_forward_alone_and_no_interrupt_outlasts_that():
    interrupts = []

    def forward(self, x):
        y = F.linear(x, self.matrix)
        for interrupt in interrupts:
            raise interrupt
        return y

    prepared, x = with_a_matrix(forward)
    assert_same(prepared.forward(x), prepared(x))
    assert sqnr(prepared(x), F.linear(x, prepared.matrix)) < 30
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        prepared(x)
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_would_miss_the_rounding_is_refused(reentrant):
    prepared, x = with_a_matrix(
        lambda self, x: checkpoint(lambda x: F.linear(x, self.matrix), x, use_reentrant=reentrant)
    )
    with pytest.raises(fxq.InputError, match="Checkpoint the module that uses it"):
        prepared(x)


def test_a_conv_that_python_code_calls_has_its_input_rounded():
    def forward(self, x):
        return F.conv2d(x, self.kernel, padding=x.size(2) % 2)

    model, x = in_python(module(forward, kernel=nn.Parameter(torch.randn(8, 4, 3, 3)))), batch()
    prepared = fxq.prepare_qat_fx(model, DEFAULT, (x,))
    assert closeness(fxq.convert_fx(prepared)(x), prepared(x)) > 70


def test_a_matrix_with_its_inputs_first_is_rounded():
    prepared, x = with_a_matrix(lambda self, x: x @ self.matrix)
    assert closeness(fxq.convert_fx(prepared)(x), prepared(x)) > 70


@pytest.mark.parametrize("name", ["tied", "grouped experts"])
def test_convert_leaves_a_trainers_autocast_behind(name):
    prepared = fxq.prepare_qat_fx(MODELS[name](), {"": FORMATS["4 bits"]}, (IDS,))
    wanted = fxq.convert_fx(prepared)(IDS).logits
    accelerate.state.AcceleratorState._reset_state(True)  # it is one for the whole process
    try:
        wrapped = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(prepared)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert_same(fxq.convert_fx(wrapped)(IDS).logits, wanted)


@pytest.mark.filterwarnings("ignore:4-bit weights need")
@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"mode": "dynamic"}])
def test_after_calibration_a_small_update_moves_the_rounded_weights_as_far(options):
    model, x = chain(linear(64, 256)), torch.randn(512, 64)
    prepared = fxq.prepare_qat_fx(fxq.quantize(model, [x], convert=False, **options), {}, (x,))
    before = fxq.convert_fx(prepared)[0].weight.clone()
    update = float((before - model[0].weight).std().detach()) / 3
    prepared[0].weight.data += update
    moved = (fxq.convert_fx(prepared)[0].weight.clone() - before).mean()
    assert 0.6 * update < moved < 1.4 * update


def test_a_layer_pruned_before_prepare_converts_with_its_zeros():
    model, x = chain(linear(), linear()), batch((16,))
    prune.l1_unstructured(model[1], "weight", 0.5)
    quantized = fxq.convert_fx(tuned(fxq.prepare_qat_fx(model, DEFAULT, (x,)), 1, x))
    assert (fxq.layer_map(quantized)["1"].weight_int8 == 0).float().mean() >= 0.5
