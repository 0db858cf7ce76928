"""What is fused, which edges are 8-bit, and what must be left alone."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    FLOAT_TYPES,
    VECTOR,
    assert_quantized_like,
    batch,
    called,
    chain,
    checked,
    conv,
    float_weights,
    int8,
    linear,
    module,
    norm,
    prepare,
    sqnr,
)

NORMS = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d]


@pytest.mark.parametrize("activation", [nn.Identity, nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("with_norm, with_add", [(0, 0), (1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("rank, groups", [(0, 1), (1, 1), (2, 1), (2, 2), (2, 4), (3, 1)])
def test_a_layer_and_its_tail_become_one_op(rank, groups, with_norm, with_add, activation):
    def layer():
        return (
            getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1, groups=groups) if rank else linear(4, 4)
        )

    def forward(self, x):
        h = self.first(x * 4)
        y = self.norm(self.layer(h))
        return self.last(self.activation(y + h if with_add else y))

    layers = {"first": layer(), "layer": layer(), "last": layer(), "activation": activation()}
    model = module(forward, norm=norm(4, NORMS[rank]) if with_norm else nn.Identity(), **layers)
    quantized = checked(model, (4, *[5] * rank))
    assert called(quantized) == ["mul", "Quantize", *["Int8Conv" if rank else "Int8Linear"] * 3]
    assert (int8(quantized, "layer").inner_grid is not None) == with_add


@pytest.mark.parametrize(
    "add",
    [torch.add, operator.add, operator.iadd, lambda a, b: b + a, lambda a, b: a.add_(other=b)],
)
@pytest.mark.parametrize(
    "relu", [F.relu, torch.relu_, lambda x: x.relu(), lambda x: F.relu(input=x, inplace=True)]
)
def test_every_spelling_fuses(add, relu):
    def forward(self, x):
        y = F.conv2d(x, weight=self.weight, padding=(1,))
        y = F.batch_norm(y, self.bn.running_mean, self.bn.running_var, self.bn.weight, eps=0.1)
        return relu(add(y, x))

    quantized = checked(module(forward, weight=nn.Parameter(torch.randn(4, 4, 3, 3)), bn=norm()))
    assert called(quantized) == ["Quantize", "Int8Conv"] and not float_weights(quantized)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same", "dilation": 2},
        {"padding": "valid", "stride": (2, 1), "bias": False},
        {"padding": (2, 0), "padding_mode": "reflect"},
        {"padding_mode": "replicate"},
        {"padding": "same", "padding_mode": "circular"},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv_options(options):
    layer = nn.Conv2d(4, 6, (4, 3), **{"padding": 1, **options})
    assert called(checked(chain(conv(), layer, norm(6)))) == ["Quantize", "Int8Conv", "Int8Conv"]


@pytest.mark.parametrize(
    "between, expected",
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True), ["Int8MaxPool"]),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), ["Int8AvgPool"]),
        (nn.AdaptiveAvgPool2d((None, 3)), ["Int8AdaptiveAvgPool"]),
        (nn.AdaptiveMaxPool2d(2), ["Int8AdaptiveMaxPool"]),
        (module(lambda self, x: F.relu(F.max_pool2d(x, 2))), ["Int8MaxPool", "Int8Clamp"]),
        (module(lambda self, x: x.view(x.size(0), 4, -1, 2)), ["reshape"]),
        (module(lambda self, x: (x + F.max_pool2d(x, 3, 1, 1)).relu()), ["Int8MaxPool", "Int8Add"]),
        (module(lambda self, x: x.view(size=(-1, 4, 4, 16))), ["reshape"]),
        (
            module(lambda self, x: x.permute(0, 1, 3, 2).contiguous()[:, :, 1:]),
            ["permute", "contiguous", "getitem"],
        ),
        (
            module(lambda self, x: torch.cat(x.chunk(2, 1)[::-1], 1)),
            ["chunk", "getitem", "cat", "Quantize"],
        ),
        (
            module(lambda self, x: torch.cat([x.chunk(2, 1)[1], x[:, :2].tanh()], dim=1)),
            ["chunk", "getitem", "getitem", "Int8Lookup", "Int8Cat"],
        ),
        (
            module(lambda self, x: x * x.mean((2, 3), True).sigmoid()),
            ["Int8Mean", "Int8Lookup", "Int8Mul"],
        ),
        (
            module(lambda self, x: x.mean(1)[:, None].expand_as(x) * x),
            ["Int8Mean", "getitem", "expand_as", "Int8Mul"],
        ),
        (module(lambda self, x: x * F.relu6(x + 3) / 6), ["Int8Lookup"]),
        (
            module(lambda self, x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))),
            ["Int8Lookup"],
        ),
        (module(lambda self, x: x.mul_(x.sigmoid())), ["Int8Lookup"]),
        (module(lambda self, x: x.clamp(-0.3, 0.5)), ["Int8Lookup"]),
        (module(lambda self, x: x.clamp(min=0)), []),
        (nn.Hardtanh(0, 6), []),
        (nn.GELU("tanh"), ["Int8Lookup"]),
        (nn.LeakyReLU(0.2, inplace=True), ["Int8Lookup"]),
        (nn.ZeroPad2d((1, 0, 2, 1)), ["Int8Pad"]),
        (module(lambda self, x: F.pad(x, (1, 1, 0, 0), "reflect")), ["pad"]),
        (nn.Upsample(scale_factor=2), ["Upsample"]),
        (nn.UpsamplingBilinear2d(size=11), ["Int8Upsample"]),
        (
            module(lambda self, x: F.interpolate(x, x.size(2) + 3, mode="bilinear")),
            ["add", "Int8Upsample"],
        ),
        (nn.Upsample(scale_factor=2, mode="bicubic"), ["Upsample", "Quantize"]),
        (module(lambda self, x: F.pad(x, (1, 1), value=2.0)), ["pad", "Quantize"]),
        (nn.Softmax(1), ["Softmax", "Quantize"]),
        (
            module(lambda self, x: F.avg_pool2d(x, x.size(3) // 2)),
            ["floordiv", "avg_pool2d", "Quantize"],
        ),
        (module(lambda self, x: torch.add(x, x, alpha=3)), ["add", "Quantize"]),
    ],
)
def test_ops_between_layers(between, expected):
    quantized = checked(chain(conv(), between, conv()))
    assert called(quantized) == ["Quantize", "Int8Conv", *expected, "Int8Conv"]


def test_outputs_are_never_rounded_to_eight_bits():
    quantized = checked(chain(conv(), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()))
    assert called(quantized) == ["Quantize", "Int8Conv", "MaxPool2d", "Flatten"]
    assert len(quantized(batch(size=64)).unique()) > 1000


def test_a_transformers_residual_stream_stays_in_float():
    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())

    blocks = [module(forward, norm=nn.LayerNorm(16), up=linear(), down=linear()) for _ in "ab"]
    quantized = checked(chain(*blocks), (5, 16))
    assert called(quantized) == ["LayerNorm", "Quantize", "Int8Linear", "Int8Linear"] * 2
    assert int8(quantized, "0.down").output_grid is None


def test_an_input_is_quantized_once_for_all_its_readers():
    model = module(lambda self, x: (self.a(x), self.b(x)), a=conv(), b=conv())
    assert called(checked(model)) == ["Quantize", "Int8Conv", "Int8Conv"]


def test_only_floating_point_tensors_get_observers():
    def forward(self, ids, mask):
        rows = (ids + ids).flatten()
        h = self.table(rows).masked_fill(mask.flatten()[:, None], 0)
        return self.fc(h).view(ids.size(0) + 0, -1), rows

    model = module(forward, table=nn.Embedding(50, 16), fc=linear())
    example = (torch.randint(25, (9, 3)), torch.rand(9, 3) < 0.2)
    prepared = fxq.prepare_fx(model, fxq.get_default_qconfig_mapping(), example)
    assert sum(isinstance(m, fxq.ObserverBase) for m in prepared.modules()) == 1
    prepared(*example)
    (got, rows), want = fxq.convert_fx(prepared)(*example), model(*example)
    assert_quantized_like(got, want[0])
    assert torch.equal(rows, want[1])


def reads_before_the_norm(self, x):
    h = self.a(x)
    return self.bn(h) * h.tanh()


def calls_a_layer_twice(self, x):
    return self.a(self.bn(self.a(x)).relu())


def reads_the_weight(self, x):
    return self.bn(self.a(x)) * self.a.weight.abs().sum()


def returns_what_it_also_reads(self, x):
    h = self.a(x).relu()
    return self.b(h), h


def changes_several_at_once(self, x):
    h = self.a(x)
    first = self.b(h)
    torch._foreach_mul_([h], 2.0)
    return self.b(h) + first


def statement_on_the_output(self, x):
    h = self.a(x)
    h.relu_()
    return self.b(h)


def changes_a_tensor_that_has_a_view(self, x):
    h = self.a(x)
    view = h.view(-1, 4, 8, 8)
    h.relu_()
    return self.b(view)


def changes_a_view(self, x):
    h = self.a(x)
    first = self.b(h)
    h[:, :2].mul_(-3)
    return first, self.b(h)


def changes_the_input_before_the_add(self, x):
    h = self.a(x)
    x.mul_(-2)
    return h + x


def adds_into_a_tensor_read_later(self, x):
    h = self.a(x)
    alias = h.flatten(2)
    h += self.b(h)
    return alias


def adds_into_the_argument(self, x):
    alias = x[:]
    x += self.a(x)
    return self.b(alias)


def assigns_items(self, x):
    h = self.a(x)
    h[:, 0] = 1
    return self.b(h)


def residual_is_larger(self, x):
    return self.b(self.a(x[:1]) + x)


@pytest.mark.parametrize(
    "forward",
    [
        reads_before_the_norm,
        calls_a_layer_twice,
        reads_the_weight,
        returns_what_it_also_reads,
        changes_several_at_once,
        statement_on_the_output,
        changes_a_tensor_that_has_a_view,
        changes_a_view,
        changes_the_input_before_the_add,
        adds_into_a_tensor_read_later,
        adds_into_the_argument,
        assigns_items,
        residual_is_larger,
    ],
)
def test_sharing_and_mutation_keep_their_meaning(forward):
    model, x = module(forward, a=conv(), b=conv(), bn=norm()), batch()
    assert fxq.summary(checked(model)).int8_mac_fraction == 1
    with torch.no_grad():
        torch.testing.assert_close(
            fxq.fuse_fx(model)(x.clone()), model(x.clone()), atol=1e-4, rtol=1e-4
        )


def test_a_residual_may_broadcast_where_the_example_did_not():
    model = module(lambda self, query, x: self.fc(query) + x, fc=linear())
    query, x = batch(VECTOR, 1), batch(VECTOR, 7)
    assert_quantized_like(fxq.quantize(model, [(query, x[:1])])(query, x), model(query, x))


def test_a_shared_layer_keeps_one_copy_of_its_weight():
    quantized = checked(module(lambda self, x: self.a(self.a(x).relu()), a=conv()))
    assert len({t.data_ptr() for t in quantized.buffers() if t.dtype == torch.int8}) == 1


def test_a_norm_over_another_dimension_is_not_folded():
    model, x = chain(linear(), norm(16, nn.BatchNorm1d)), batch((16, 16))
    assert called(checked(model, (16, 16))) == ["Quantize", "Int8Linear", "BatchNorm1d"]
    assert_quantized_like(checked(model, VECTOR)(x), model(x))
    fused = fxq.fuse_fx(model)
    assert min(sqnr(fused(data), model(data)) for data in (x, x[0])) > 100


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_have_the_layout_of_float(layout):
    model, x = chain(conv(), nn.ReLU(), conv()), batch().to(memory_format=layout)
    assert fxq.quantize(model, [x])(x).stride() == model(x).stride()


def test_a_transposed_residual_decides_the_layout_as_in_float():
    model = module(
        lambda self, x: (x.transpose(1, 2) + self.fc(x)).transpose(1, 2).view(-1), fc=linear()
    )
    checked(model, (16, 16))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_models_of_every_float_type(dtype):
    model, x = chain(conv(), norm(), nn.ReLU(), conv()).to(dtype), batch(size=64).to(dtype)
    assert_quantized_like(fxq.quantize(model, [x])(x), model(x))


@pytest.mark.parametrize("weight, data", [(0, 1), (1e-12, 1), (1, 1e-20), (1e-3, 1e30)])
def test_extreme_weights_and_inputs_keep_the_bias(weight, data):
    model, x = chain(linear(), nn.ReLU(), linear()), batch(VECTOR, 64) * data
    model[0].weight.data *= weight
    assert_quantized_like(fxq.quantize(model, [x])(x), model(x))


@pytest.mark.parametrize("layer, shape", [(linear(256, 8), (256,)), (conv(64, 8), (64, 3, 3))])
def test_bright_inputs_and_heavy_weights_do_not_saturate(layer, shape):
    nn.init.uniform_(layer.weight, 0.95, 1)
    x = 1 - torch.rand(8, *shape) / 20
    assert_quantized_like(fxq.quantize(layer, [x])(x), layer(x), floor=40)


def test_a_prepared_model_still_computes_in_float():
    model, x = chain(conv(), norm(), nn.ReLU(), conv()), batch()
    assert sqnr(prepare(model)(x), model(x)) > 100


def test_a_batch_of_one_still_shows_the_layout():
    def forward(self, x):
        x = x.transpose(0, 1)
        return (x + self.fc(x)).transpose(0, 1).view(-1, 16)

    model, x = module(forward, fc=linear()), batch((30, 16), 3)
    assert_quantized_like(fxq.quantize(model, x.split(1))(x), model(x))


def test_a_converted_model_can_be_cast():
    model, x = chain(conv(), nn.GroupNorm(2, 4), conv()), batch(size=32)
    assert_quantized_like(fxq.quantize(model, [x]).double()(x.double()), model.double()(x.double()))
