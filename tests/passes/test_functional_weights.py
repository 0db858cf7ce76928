"""What happens around code that keeps its Python forward: its weights, and its other branches."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import (
    IMAGE,
    VECTOR,
    assert_quantized_like,
    assert_same,
    batch,
    calibrated,
    chain,
    checked,
    conv,
    float_weights,
    in_python,
    linear,
    module,
    ops_run_by,
    own_class,
    rows_of,
    sqnr,
)


def project(x, weight, bias):
    return F.linear(x.flip(0) if len(x) > 1 else x, weight, bias)


torch.fx.wrap("project")

USES = {
    "linear": lambda self, x: F.linear(x, self.fc.weight, self.fc.bias * 2),
    "keywords": lambda self, x: F.linear(input=x, weight=self.fc.weight.to(x.dtype)),
    "transpose": lambda self, x: x @ self.fc.weight.T,
    "product": lambda self, x: torch.matmul(x, self.fc.weight),
    "addmm": lambda self, x: torch.addmm(self.fc.bias, x, self.fc.weight.t()),
    "wrapped": lambda self, x: project(x, self.fc.weight, self.fc.bias),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
    "mode, kernel", [("static", "dynamic_linear"), ("weight_only", "weight_only_8")]
)
def test_a_weight_that_python_multiplies_with(name, mode, kernel):
    model, x = module(USES[name], fc=linear()), batch(VECTOR)
    model = model if name == "wrapped" else in_python(model)
    quantized = fxq.quantize(model, [x], mode)
    assert_quantized_like(quantized(x), model(x), 35)
    ran = ops_run_by(quantized, x)
    assert kernel in ran and not ran & {"mm", "addmm", "bmm"}
    assert all(parameter.dim() == 1 for parameter in quantized.parameters())
    _, row, total = rows_of(fxq.summary(quantized))[:3]
    assert row.startswith("fc linear int8") and row.endswith("2,048") and total.startswith("100")
    other = fxq.quantize(
        copy.deepcopy(model).apply(lambda m: m.__class__ is nn.Linear and m.reset_parameters()),
        [x],
        mode,
    )
    other.load_state_dict(quantized.state_dict())
    assert_same(other(x), quantized(x))
    assert_same(copy.deepcopy(quantized)(x), quantized(x))


class PadsItself(nn.Conv2d):
    def forward(self, x):
        extra = max(x.size(-1) % 2, 0)
        options = (self.stride, 1, self.dilation, self.groups)
        return F.conv2d(F.pad(x, (0, extra, 0, extra)), self.weight, self.bias, *options)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_conv_that_python_calls(groups, layout):
    model = chain(PadsItself(4, 8, 3, 2, groups=groups))
    quantized, x = checked(model), batch((4, 9, 7)).contiguous(memory_format=layout) * 30
    assert_quantized_like(pickle.loads(pickle.dumps(quantized))(x), model(x), 30)
    assert quantized(x).stride() == model(x).stride()
    assert "convolution" not in ops_run_by(quantized, x)
    assert fxq.summary(quantized).int8_mac_fraction == 1


@pytest.mark.parametrize("padding", ["same", "valid", (2,), (0, 1)])
def test_every_padding_of_such_a_conv(padding):
    def forward(self, x):
        return F.conv2d(x, self.kernel, None, 1, padding, (1, 3))

    model = in_python(module(forward, kernel=nn.Parameter(torch.randn(5, 4, 3, 2))))
    assert "convolution" not in ops_run_by(checked(model), batch())


@pytest.mark.parametrize("keep", [lambda model: model, in_python])
def test_products_without_an_int8_form_count_as_float(keep):
    def forward(self, x):
        return torch.einsum("bi,ihd->bhd", self.fc(x), self.heads)

    model = keep(module(forward, fc=linear(), heads=nn.Parameter(torch.randn(16, 3, 16))))
    with pytest.warns(fxq.FxqWarning, match="Only 25%"):
        assert fxq.summary(checked(model, VECTOR)).int8_mac_fraction == 0.25


def test_layers_that_the_model_differentiates_stay_in_float():
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            force = torch.autograd.grad(self.energy(x).sum() + x.square().sum() / 100, x)[0]
        return self.head(force)

    model = module(forward, energy=chain(linear(), nn.Tanh(), linear()), head=linear())
    with pytest.warns(fxq.FxqWarning, match="Only"):
        assert "is differentiated by" in str(fxq.summary(checked(model, VECTOR)))


@pytest.mark.parametrize("mode", ["static", "dynamic", "weight_only"])
def test_autocast_around_the_model_gives_floats_dtypes(mode):
    def forward(self, x):
        return self.a(x), self.b(x) + x, self.loose(x)

    loose = in_python(module(USES["linear"], fc=linear()))
    model, x = module(forward, a=linear(), b=linear(), loose=loose), batch(VECTOR)
    quantized = fxq.quantize(model, [x], mode)
    with torch.autocast("cpu"):
        assert_quantized_like(quantized(x), model(x))


def test_a_weight_that_is_also_read_stays_as_it_is():
    model = module(lambda self, x: F.linear(x, self.fc.weight) + self.fc.weight[0], fc=linear())
    x = batch(VECTOR)
    with pytest.warns(fxq.FxqWarning, match="Nothing in this model"):
        assert_same(fxq.quantize(in_python(model), [x])(x), model(x))


@pytest.mark.parametrize(
    "rule", [{"module_name": [("0.fc", None)]}, {"object_type": [(F.linear, None)]}]
)
def test_rules_reach_such_weights(rule):
    inner = module(lambda self, x: F.linear(x if x.any() else -x, self.fc.weight), fc=linear())
    mapping = {"": fxq.default_qconfig, **rule}
    quantized = fxq.convert_fx(calibrated(chain(inner, linear(16, 200)), VECTOR, mapping))
    assert_same(quantized[0].fc.weight, inner.fc.weight)


def test_gradients_still_reach_the_input():
    model, x = in_python(module(USES["linear"], fc=linear())), batch(VECTOR).requires_grad_()
    got, want = (torch.autograd.grad(m(x).sum(), x)[0] for m in (fxq.quantize(model, [x]), model))
    assert_quantized_like(got, want)


@pytest.mark.parametrize("mode", ["dynamic", "weight_only"])
def test_modes_without_calibration_cover_branches_that_the_example_missed(mode):
    def forward(self, x):
        return self.a(x) if len(x) > 4 else self.b(x)

    model = module(forward, a=linear(), b=linear())
    quantized, x = fxq.quantize(model, [batch(VECTOR)], mode), batch(VECTOR, 2)
    assert_quantized_like(quantized(x), model(x))
    assert not ops_run_by(quantized, x) & {"mm", "addmm"}
    assert sqnr(torch.jit.script(quantized)(x), model(x)) > 35


# ---- Branches that calibration did not take


def forks(other):
    return lambda x: -x.relu() if x.size(-1) > 6 else other(x.relu())


def in_root(fork, rest):
    return module(lambda self, x: self.rest(fork(self.first(x))), first=conv(), rest=rest)


def in_child(fork, rest):
    return chain(conv(), module(lambda self, x: fork(x)), rest)


PLACES = pytest.mark.parametrize("build", [in_root, in_child])
SMALL = (4, 4, 4)


def assert_runs_in_float(quantized, model, x):
    """Only the weights' rounding is left."""
    with pytest.warns(fxq.FxqWarning, match="this call computes in float"):
        assert_quantized_like(quantized(x), model(x), 35)


@PLACES
@pytest.mark.parametrize("factor", [1, -50, -0.002])
@pytest.mark.parametrize("depth", [1, 2])
def test_another_branch_gives_a_right_result(build, factor, depth):
    model = build(forks(lambda x: x * factor), chain(*(conv(bias=False) for _ in range(depth))))
    prepared, x = calibrated(model), batch(SMALL)
    quantized = fxq.convert_fx(prepared)
    assert_runs_in_float(quantized, model, x)
    assert_runs_in_float(fxq.convert_fx(prepared, debug=True), model, x)
    unchecked, usual = fxq.convert_fx(prepared, check_ranges=False), batch(IMAGE)
    assert sqnr(unchecked(x), model(x)) < 10
    assert_same(quantized(usual), unchecked(usual))


def scaled(x):
    return x * (1 if len(x) > 4 else 100)


def as_residual():
    def forward(self, x):
        residual = self.fork(x)
        return self.last(self.first(x) + residual)

    return module(forward, first=conv(), last=conv(), fork=module(lambda self, x: scaled(x)))


def by_changing_its_argument():
    def forward(self, x):
        y = x.sin()
        self.fork(y[:, :3])
        return self.rest(y)

    fork = module(lambda self, x: x.copy_(scaled(x)).sum())
    return module(forward, fork=fork, rest=chain(conv(), conv()))


def in_a_hook_of_the_root():
    model = chain(conv(), conv())
    model.register_forward_pre_hook(lambda _, args: scaled(*args))
    return model


@pytest.mark.parametrize("build", [as_residual, by_changing_its_argument, in_a_hook_of_the_root])
def test_every_way_out_of_python_code_is_guarded(build):
    assert_runs_in_float(checked(model := build()), model, batch(size=2))


@pytest.mark.parametrize("keep", [lambda model: model, own_class, in_python])
def test_a_layer_that_both_a_graph_and_python_use(keep):
    inner = in_python(module(lambda self, x: F.linear(x, self.fc.weight), fc=linear()))
    model = keep(module(lambda self, x: self.inner(self.inner.fc(x)), inner=inner))
    quantized, x = checked(model, VECTOR), batch(VECTOR)
    assert not ops_run_by(quantized, x) & {"mm", "addmm"}
    assert fxq.summary(quantized).int8_mac_fraction == 1
    matrices = {t.data_ptr(): t.dtype for t in quantized.state_dict().values() if t.dim() == 2}
    assert list(matrices.values()) == [torch.int8]


def by_index(self, x):
    return torch.cat(
        [
            F.linear(part, self.stack[i])
            for i, part in zip(torch.tensor([2, 0]), x.chunk(2), strict=True)
        ]
    )


def inputs_first(self, x):
    return sum(x @ self.stack[i] for i in range(3))


def grouped(self, x):
    ends = torch.tensor([3, 3, len(x)], dtype=torch.int32)
    return F.grouped_mm(x, self.stack.transpose(-2, -1), offs=ends)


def batched(self, x):
    return torch.bmm(x.expand(3, -1, -1), self.stack)


def batched_by_operator(self, x):
    return x.expand(3, -1, -1) @ self.stack.transpose(1, 2)


STACKS = pytest.mark.parametrize(
    "forward", [by_index, inputs_first, grouped, batched, batched_by_operator]
)


@STACKS
def test_experts_get_the_techniques_and_keep_them_in_a_state(forward):
    model = in_python(module(forward, stack=nn.Parameter(torch.randn(3, 40, 40))))
    x = torch.randn(600, 4) @ torch.randn(4, 40) + 0.1 * torch.randn(600, 40)
    first, second, plain = (
        fxq.prepare_fx(model, {"": fxq.get_weight_only_qconfig(4)}, (x,)) for _ in range(3)
    )
    fxq.compensate(first, [x[:512]])
    second.load_state_dict(first.state_dict())
    got, again, off = (fxq.convert_fx(each)(x[512:])[-40:] for each in (first, second, plain))
    assert_same(got, again)
    assert sqnr(got, model(x[512:])[-40:]) > sqnr(off, model(x[512:])[-40:]) + 5


@pytest.mark.parametrize("forward", [batched, batched_by_operator])
def test_a_graph_hands_on_a_stack(forward):
    model, x = (
        chain(linear(40, 40), module(forward, stack=nn.Parameter(torch.randn(3, 40, 40)))),
        batch((40,)),
    )
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x), 30)
    assert fxq.summary(quantized).int8_mac_fraction == 1 and not float_weights(quantized)


@pytest.mark.parametrize("keep", [lambda model: model, in_python])
def test_a_router_keeps_8_bits_unless_a_rule_names_it(keep):
    def forward(self, x):
        x = self.first(x) + x
        weights = self.gate(x).float().softmax(-1).topk(2).values
        return self.last(x * weights.sum(-1, keepdim=True)).sort().values

    def bits(**options):
        layers = fxq.layer_map(fxq.quantize(model, [batch((32,))], **options))
        return [layers[name].format for name in ("first", "gate", "last")]

    model = keep(module(forward, first=linear(32, 32), gate=linear(32, 4), last=linear(32, 32)))
    qconfig = fxq.get_weight_only_qconfig(4)
    assert bits(weight_bits=4) == ["int4", "int8", "int4"]
    assert bits(qconfig_mapping={"": qconfig, "module_name": [("gate", qconfig)]}) == ["int4"] * 3


@STACKS
@pytest.mark.parametrize("options", [{}, {"mode": "weight_only", "weight_bits": 4}])
def test_a_stack_of_experts(forward, options):
    model, x = in_python(module(forward, stack=nn.Parameter(torch.randn(3, 40, 40)))), batch((40,))
    quantized = copy.deepcopy(fxq.quantize(model, [x], **options))
    assert_quantized_like(quantized(x), model(x), 18 if options else 35)
    assert_quantized_like(quantized.stack[:2], model.stack[:2], 18)
    assert not ops_run_by(quantized, x) & {"mm", "_grouped_mm", "stack"}
    assert fxq.summary(quantized).int8_mac_fraction == 1 and not float_weights(quantized)


def test_a_subclass_of_attention_keeps_its_forward():
    class SelfAttention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0].tanh()

    model, x = chain(SelfAttention(16, 2)), batch((5, 16))
    quantized = fxq.quantize(model, [x])
    assert_quantized_like(quantized(x), model(x), 30)
    assert not ops_run_by(quantized, x) & {"mm", "addmm"}
    assert fxq.summary(quantized).int8_mac_fraction == 1
