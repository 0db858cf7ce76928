"""Small models, and the comparisons that many tests make."""

import math
import tempfile

import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxq
from fxq.formats.int4 import Int4Format
from fxq.formats.tuning import Tuning

IMAGE, VECTOR = (4, 8, 8), (16,)
# One range for each tensor, even before a depthwise conv.
PER_TENSOR = fxq.default_qconfig._replace(
    activation=fxq.HistogramObserver.with_args(qscheme="per_tensor_affine")
)
FLOAT_TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def sqnr(got, want):
    got, want = got.detach().double(), want.detach().double()
    return 20 * torch.log10(want.norm() / (got - want).norm()).item()


def assert_quantized_like(got, want, floor=22):
    """Close to float, yet too far from it to have been computed in float."""
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_quantized_like(*pair, floor)
        return
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert floor < (db := sqnr(got, want)) < 90, db


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def module(forward, **children):
    """An eval-mode module with this forward and these attributes."""
    model = type("Model", (nn.Module,), {"forward": forward, "__module__": forward.__module__})()
    for name, child in children.items():
        setattr(model, name, child)
    return model.eval()


def conv(inputs=4, outputs=4, **options):
    return nn.Conv2d(inputs, outputs, 3, **{"padding": 1, **options})


def linear(inputs=16, outputs=16):
    return nn.Linear(inputs, outputs)


def norm(channels=4, cls=nn.BatchNorm2d):
    layer = cls(channels)
    with torch.no_grad():
        layer.running_mean.uniform_(-0.4, 0.4)
        layer.running_var.uniform_(0.3, 2)
        layer.weight.uniform_(0.6, 1.4)[-1] *= -1
        layer.bias.uniform_(-0.3, 0.3)
    return layer


def chain(*layers):
    return nn.Sequential(*layers).eval()


def small_cnn():
    return chain(conv(), norm(), nn.ReLU(), nn.MaxPool2d(2), conv(), nn.Flatten(), linear(64))


def batch(shape=IMAGE, size=8):
    return torch.randn(size, *shape)


def prepare(model, shape=IMAGE, mapping=None, **options):
    mapping = mapping or fxq.get_default_qconfig_mapping()
    return fxq.prepare_fx(model, mapping, (batch(shape),), **options)


def calibrated(model, shape=IMAGE, mapping=None, **options):
    prepared = prepare(model, shape, mapping, **options)
    fxq.calibrate(prepared, [batch(shape, 64) for _ in range(3)])
    return prepared


def checked(model, shape=IMAGE, mapping=None, floor=22, **options):
    """Quantizes, and checks every engine and a saved copy against debug, and that against float."""
    prepared, x = calibrated(model, shape, mapping, **options), batch(shape, 5)
    with torch.no_grad():
        prepared(x.clone())  # so that chance outliers are not clipped
    with torch.no_grad():
        defined = fxq.convert_fx(prepared, debug=True)(x.clone())
        assert_quantized_like(defined, model(x.clone()), floor)
        for engine in fxq.engines():
            assert_same(fxq.convert_fx(prepared, engine=engine)(x.clone()), defined)
        quantized = fxq.convert_fx(prepared)
        assert_same(reloaded(quantized, model)(x.clone()), defined)
    return quantized


def reloaded(quantized, model, **options):
    with tempfile.TemporaryDirectory() as folder:
        fxq.save(quantized, f"{folder}/model.safetensors")
        return fxq.load(f"{folder}/model.safetensors", model, **options)


def called(graph_module):
    """What each call of a graph calls, by name, leaving out guards and size queries."""
    names = []
    for node in graph_module.graph.nodes:
        if node.op == "call_module":
            names.append(type(graph_module.get_submodule(node.target)).__name__)
        elif node.op.startswith("call_"):
            names.append(getattr(node.target, "__name__", node.target))
    return [name for name in names if not name.startswith("expect_") and name != "size"]


class _Ran(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def ops_run_by(model, x):
    with torch.no_grad(), _Ran() as ran:
        model(x)
    return ran.names


def float_weights(model):
    """Leaves out norms and the biases before them, which stay for Python code to use."""
    return [parameter for parameter in model.parameters() if parameter.dim() > 1]


def int8(model, path):
    return fxq.layer_map(model)[str(path)]


def rows_of(summary):
    return [" ".join(line.split()) for line in str(summary).splitlines()]


def own_class(model):
    """Makes a model keep its class, with its graph installed in it."""
    model.generate = None
    return model


def in_python(model):
    """Makes a model's own forward one that cannot be traced."""
    cls = type(model)

    def forward(self, x):
        return cls.forward(self, x) if x.numel() >= 0 else x

    model.__class__ = type(cls.__name__, (cls,), {"forward": forward})
    return model


def qparams(scale, zero_point, low=0, high=255):
    return torch.tensor([scale, zero_point, low, high], dtype=torch.float32)


def qdata(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


@st.composite
def any_qparams(draw, least=1e-3, most=1.0):
    low, high = draw(st.sampled_from([(0, 255), (0, 255), (0, 127), (120, 135)]))
    scale = math.exp(draw(st.floats(math.log(least), math.log(most))))
    return qparams(scale, draw(st.integers(low, high)), low, high)


@st.composite
def seeds(draw):
    """Seeds torch's generator, so that the tensors of a failing example can be made again."""
    torch.manual_seed(seed := draw(st.integers(0, 2**20)))
    return seed


def restride(draw, x):
    """The same values, with dimensions in another order in memory, and perhaps gaps."""
    order = draw(st.permutations(range(x.dim())))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in order]
    room = torch.zeros(
        [x.size(d) * step + 1 - step % 2 for d, step in zip(order, steps, strict=True)]
    )
    view = room.to(x.dtype)[
        tuple(slice(0, x.size(d) * s, s) for d, s in zip(order, steps, strict=True))
    ]
    return view.permute([order.index(d) for d in range(x.dim())]).copy_(x)


# Below, at and above each vector width and block.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
EXTREMES = [0.0, -0.0, math.nan, math.inf, -math.inf, 3e38, -3e38, 1e-40, -1e-40, 65504.0, 1e300]


@st.composite
def float_tensors(draw, min_dims=0):
    draw(seeds())
    shape = draw(st.lists(st.sampled_from(SIZES[:14]), min_size=min_dims, max_size=3))
    x = torch.randn(shape, dtype=torch.float64) * 10.0 ** draw(st.integers(-6, 3))
    for value in draw(st.lists(st.sampled_from(EXTREMES), max_size=3)):
        x.view(-1)[torch.randint(x.numel(), ())] = value
    return restride(draw, x.to(draw(st.sampled_from(FLOAT_TYPES))))


def quantize_groups(weight, group_size):
    return Int4Format(group_size).quantize(weight.float(), Tuning(), "a weight", None)
