"""torch.export and torch.compile on converted models."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fxq
from fxq.ops import shapes
from helpers import assert_same, batch, conv, module, own_class, small_cnn
from op_calls import valid_calls
from shippable import CASES, Branching


class Straight(Branching):
    """Keeps its class, but has no branch on a value, which no exporter could follow."""

    generate = None

    def forward(self, x):
        return torch.nn.functional.linear(self.head(self.block(x).mean((2, 3))), self.matrix)


def converted(name):
    return CASES[name].quantized(Straight() if name == "partly_traced" else None)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_export_keeps_the_bits_at_any_batch_size(name):
    quantized, data = converted(name), CASES[name].data
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    program, x = (
        torch.export.export(quantized, (data(size=3),), dynamic_shapes=dynamic),
        data(size=5),
    )
    assert_same(tree_leaves(program.module()(x)), tree_leaves(quantized(x)))
    assert "torch.ops.fxq." in str(program)


@pytest.mark.parametrize("keep", [lambda model: model, own_class, torch.fx.symbolic_trace])
def test_an_export_takes_keywords_by_their_names(keep):
    def forward(self, x, shift=0.0, gain=1.0, less=0.0):
        return self.a(x + shift) * gain - less

    call = {"less": batch(), "x": batch(), "gain": batch()}
    quantized = fxq.quantize(keep(module(forward, a=conv())), [call], "static")
    assert_same(torch.export.export(quantized, (), call).module()(**call), quantized(**call))


def test_an_exported_program_can_be_saved():
    quantized, x, file = converted("trained"), batch(), io.BytesIO()
    torch.export.save(torch.export.export(quantized, (x,)), file)
    file.seek(0)
    assert_same(torch.export.load(file).module()(x), quantized(x))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_compile_makes_one_graph(name):
    quantized, data = converted(name), CASES[name].data
    has_lstm = hasattr(quantized, "lstm")  # the compiler breaks its graph at any nn.LSTM
    compiled = torch.compile(quantized, backend="aot_eager", fullgraph=not has_lstm)
    with torch.no_grad():
        for x in (data(size=3), data(size=5)):
            assert_same(compiled(x), quantized(x))


@pytest.mark.slow
def test_inductor_keeps_the_bits_and_sees_new_weights():
    quantized, other = (fxq.quantize(small_cnn(), [batch()]) for _ in range(2))
    compiled, x = torch.compile(quantized), batch()
    assert_same(compiled(x), quantized(x))
    quantized.load_state_dict(other.state_dict())
    assert_same(compiled(x), other(x))


@pytest.mark.parametrize("name", shapes.SHAPED)
def test_predicted_shapes_and_strides_are_the_real_ones(name):
    def layouts(arguments):
        results = tree_leaves(getattr(torch.ops.fxq, name)(*arguments))
        # The stride of a dimension of size 1 means nothing.
        return [
            (y.dtype, [(n, step * (n > 1)) for n, step in zip(y.shape, y.stride(), strict=True)])
            for y in results
        ]

    def last(x):
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.shape[2:] == (6, 6) else x

    for arguments in (valid_calls()[name], tree_map_only(torch.Tensor, last, valid_calls()[name])):
        with FakeTensorMode() as mode:
            predicted = layouts(tree_map_only(torch.Tensor, mode.from_tensor, arguments))
        assert predicted == layouts(arguments)
