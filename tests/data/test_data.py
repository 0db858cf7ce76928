"""Calibration data as people have it, and the sample that is drawn from it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxq
from fxq.data import batches as reading
from helpers import (
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    chain,
    conv,
    float_weights,
    in_python,
    linear,
    module,
    prepare,
    small_cnn,
    sqnr,
)

pytestmark = pytest.mark.xdist_group("transformers")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def all_qparams_of(model):
    return {key: value for key, value in model.state_dict().items() if key.endswith("input_grid")}


def assert_same_ranges(model, data, plain, **options):
    got, want = (
        fxq.quantize(model, *args, smooth=False, equalize=False, **more)
        for args, more in (((data,), options), (([plain],), {}))
    )
    assert all_qparams_of(want)
    torch.testing.assert_close(all_qparams_of(got), all_qparams_of(want), rtol=1e-4, atol=0)


# ---- Forms


def tagger():
    def forward(self, input_ids, attention_mask=None):
        items, length = input_ids.shape
        return self.net(self.table(input_ids).view(items, length, -1))

    return module(forward, table=nn.Embedding(50, 16), net=chain(linear(), nn.Tanh(), linear()))


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: [{"input_ids": row, "text": "a", "label": 1} for row in ids.tolist()],
        lambda ids: [{"input_ids": ids.tolist()}],
        lambda ids: [{"input_ids": ids.numpy()}],
        lambda ids: [{"input_ids": row} for row in ids],
        lambda ids: [{"input_ids": [ids[0, :2].tolist(), ids[0, 2:].tolist(), *ids[1:].tolist()]}],
        lambda ids: [ids[:1, :0], ids[:8], {"input_ids": ids[:0]}, ids[8:]],
        lambda ids: ids.tolist(),
        lambda ids: ids.numpy(),
    ],
)
def test_forms_of_tokens(form):
    ids = torch.randint(50, (16, 6))
    assert_same_ranges(tagger(), form(ids), ids)


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda x: [list(x[:2]), list(x[2:])],
        lambda x: [(list(x), list(range(16)))],
        lambda x: TensorDataset(x, torch.arange(16)),
        lambda x: [x.double().numpy()],
    ],
)
def test_forms_of_images(form):
    x = batch(size=16)
    assert_same_ranges(small_cnn(), form(x), x)


@pytest.mark.parametrize("form", [list, lambda x: [list(x[:2]), list(x[2:])]])
def test_a_model_that_takes_a_list_of_images(form):
    def forward(self, images, targets=None):
        assert isinstance(images, list)
        return self.net(torch.stack(images))

    model, x = module(forward, net=chain(conv())), batch()
    assert_same_ranges(model, form(x), (list(x),))


def test_strings():
    def tokenizer(text, return_tensors, **limits):
        ids = torch.tensor([[ord(letter) % 50 for letter in text]])
        return {"input_ids": ids, "token_type_ids": 0 * ids}

    texts, model = ["first words", "", "other stuff"], tagger()
    ids = torch.cat([tokenizer(text, "pt")["input_ids"] for text in texts if text])
    for data in (texts, [texts], [{"id": "7", "text": text} for text in texts]):
        assert_same_ranges(model, data, ids, tokenizer=tokenizer)
    with pytest.raises(fxq.CaptureError, match="Strings need tokenizer="):
        fxq.quantize(model, texts)


def test_a_dict_of_features():
    model, x = (
        module(lambda self, features, **kwargs: self.fc(features["x"]), fc=linear()),
        batch(VECTOR),
    )
    assert_quantized_like(fxq.quantize(model, [{"x": x}])({"x": x}), model({"x": x}))


def t5(cls=transformers.T5ForConditionalGeneration):
    sizes = {
        "vocab_size": 64,
        "d_model": 32,
        "d_ff": 32,
        "d_kv": 8,
        "num_heads": 4,
        "num_layers": 1,
    }
    return cls(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()


@pytest.mark.parametrize(
    "forward", [None, lambda model, batch: model.generate(**batch, max_new_tokens=3)]
)
def test_an_encoder_decoder_without_labels(forward):
    quantized = fxq.quantize(t5(), [{"input_ids": torch.randint(3, 64, (4, 9))}], forward=forward)
    assert not [weight for weight in float_weights(quantized) if weight.dim() > 1]
    assert "int8 static" in next(
        row for row in str(fxq.summary(quantized)).splitlines() if "wi" in row
    )


def test_one_that_cannot_generate_says_what_to_add():
    with pytest.raises(fxq.CalibrationError, match="Add decoder_input_ids"):
        fxq.quantize(t5(transformers.T5Model), [{"input_ids": torch.randint(3, 64, (4, 9))}])


def test_labels_never_reach_an_optional_tensor():
    x, labels = batch(VECTOR, 64), torch.randint(10, (64,))
    masked = module(
        lambda self, x, mask=None: self.fc(x if mask is None else x * mask[:, None]), fc=linear()
    )
    for data in ((x, labels), (x, F.one_hot(labels)), (x, None, labels)):
        assert_same_ranges(masked, [data], x)
    timed = module(lambda self, x, time=None: self.fc(x), fc=linear())
    with pytest.raises(fxq.CalibrationError, match="could be labels, or forward's optional 'time'"):
        fxq.quantize(timed, [(x, labels)])


def test_forward_may_use_methods_and_inference_mode():
    class Encoder(nn.Sequential):
        @torch.inference_mode()
        def encode(self, rows):
            return self(torch.tensor(rows))

    model, x = Encoder(linear(), nn.ReLU(), linear()).eval(), batch(VECTOR, 256)
    quantized = fxq.quantize(model, [x.tolist()], forward=lambda m, rows: m.encode(rows))
    assert_quantized_like(quantized.encode(x.tolist()), model(x), 30)
    assert fxq.summary(quantized).int8_mac_fraction == 1


def test_no_batch_or_cache_changes():
    class Cache:
        def __init__(self):
            self.rows = []

    def forward(self, x, cache):
        cache.rows.append(x.mul_(2))
        return self.fc(torch.cat(cache.rows))

    x, cache = batch(VECTOR), Cache()
    fxq.quantize(module(forward, fc=linear()), [(given := x.clone(), cache)])
    assert not cache.rows and torch.equal(given, x)


def test_an_expert_without_data_becomes_dynamic():
    def forward(self, x):
        parts = (expert(x[(x[:, 0] > 9) == bool(i)]) for i, expert in enumerate(self.experts))
        return torch.cat(list(parts))

    model = module(
        forward, experts=nn.ModuleList(chain(linear(), nn.GELU(), linear()) for _ in "ab")
    )
    quantized, x = fxq.quantize(model, [batch(VECTOR, 64)]), batch(VECTOR) + 20
    assert_quantized_like(quantized(x), model(x), 30)
    assert str(fxq.summary(quantized)).count("it saw no data") == 2


@pytest.mark.parametrize("bits, floor", [(4, 35), (8, 15)])
def test_a_rule_for_a_tied_embedding_is_obeyed(bits, floor):
    model, ids = chain(nn.Embedding(50, 32), nn.Linear(32, 50)), torch.arange(50)[None]
    model[1].weight = model[0].weight
    mapping = {
        "": fxq.get_weight_only_qconfig(bits),
        "module_name": [("0", fxq.get_weight_only_qconfig(12 - bits))],
    }
    quantized = fxq.quantize(model, [ids], qconfig_mapping=mapping)
    assert floor < sqnr(quantized.get_submodule("0")(ids), model[0](ids)) < floor + 15


# ---- The sample


@pytest.mark.parametrize("value", [0, 1])
def test_constant_data_raises_where_ranges_need_data(value):
    model, dummy = chain(linear()), torch.full((4, 16), float(value))
    with pytest.raises(
        fxq.CalibrationError, match=f"Every value in the calibration data is {value}"
    ):
        fxq.quantize(model, [dummy])
    assert sqnr(fxq.quantize(model, [dummy], "dynamic")(x := batch(VECTOR)), model(x)) > 35


@pytest.mark.parametrize(
    "source", [lambda x: x.split(16), lambda x: iter(x.split(16)), lambda x: DataLoader(x, 16)]
)
def test_sorted_data_does_as_well_as_shuffled(source):
    model, x = chain(linear(64, 32)), torch.randn(2, 4096, 64)
    x[0, :, 32:] *= 0.01
    x[1, :, :32] *= 0.01
    rows = x.flatten(0, 1)
    pair = (
        fxq.quantize(model, source(data), "dynamic") for data in (rows, rows[torch.randperm(8192)])
    )
    in_order, shuffled = (sqnr(quantized(x[1]), model(x[1])) for quantized in pair)
    assert in_order > shuffled - 1


def test_padding_counts_for_nothing_and_is_ordinary_input():
    model, ids = tagger(), torch.randint(1, 50, (16, 6))
    model.table.weight[0] *= 30
    padded = {"input_ids": F.pad(ids, (0, 90)), "attention_mask": F.pad(ids, (0, 90)) > 0}
    assert_same_ranges(model, [padded], ids)
    got, want = (
        fxq.quantize(model, [data], "static")(**data)
        for data in (padded, {**padded, "attention_mask": None})
    )
    assert sqnr(got[:, :6], model(ids)) > sqnr(want[:, :6], model(ids)) + 10


def test_an_endless_stream_is_read_up_to_the_cap_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(reading, "MOST_READ", 300)
    monkeypatch.setattr(reading, "_MOST_BYTES_KEPT", 40 * 128)
    counter, model = itertools.count(), chain(linear())
    kept = reading.Batches((torch.randn(2, 16) for _ in itertools.count()), model).draw()
    assert len(kept) == 40 and kept[0][0] < 50 and kept[-1][0] > 250
    with pytest.warns(fxq.FxqWarning, match="only the start of these batches"):
        fxq.quantize(model, (torch.randn(2, 16) for _ in counter))
    assert next(counter) == 301


def test_ranges_see_all_of_a_loader_that_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(reading, "_MOST_BYTES_KEPT", 4096)
    model, x = chain(linear()), batch(VECTOR, 1024)
    got, want = (fxq.quantize(model, data, smooth=False) for data in (DataLoader(x, 8), [x]))
    assert_same(all_qparams_of(got), all_qparams_of(want))


def test_zeros_beside_real_input_are_no_dummy():
    model = module(lambda self, x, h: self.a(x.sin()) + self.b(h), a=linear(), b=linear())
    x, h = batch(VECTOR, 64), torch.zeros(64, 16)
    assert_quantized_like(fxq.quantize(model, [(x, h)])(x, h), model(x, h), 30)


def test_calibrate_refuses_constant_data_unless_it_has_had_other():
    first, second = (prepare(in_python(small_cnn())) for _ in range(2))
    with pytest.raises(fxq.CalibrationError, match="Every value in the calibration data is 1"):
        fxq.calibrate(first, [(torch.ones_like(batch()), torch.arange(8))])
    fxq.calibrate(second, [batch()])
    fxq.calibrate(second, [torch.ones_like(batch())])


def test_a_loader_whose_index_gives_other_things():
    class Loader:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return "a sample"

        def __iter__(self):
            return iter([[], *x.split(16), {}])

    assert_same_ranges(chain(linear()), Loader(), x := batch(VECTOR, 64))


def test_padding_is_ordinary_input_even_if_calibration_had_none():
    model, ids = tagger(), torch.randint(1, 50, (16, 6))
    model.table.weight[0] *= 30
    quantized = fxq.quantize(model, [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}])
    padded = F.pad(ids, (0, 9))
    assert sqnr(quantized(padded, (padded > 0).long())[:, :6], model(ids)) > 30


def test_labels_are_left_out_of_a_forward_that_could_take_them():
    def forward(self, x, labels=None):
        return self.fc(x) if labels is None else F.cross_entropy(self.fc(x), labels)

    model, x = module(forward, fc=linear()), batch(VECTOR, 64)
    assert_quantized_like(fxq.quantize(model, [(x, torch.randint(16, (64,)))])(x), model(x))
