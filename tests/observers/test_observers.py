import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fxq
from helpers import FLOAT_TYPES, assert_same, float_tensors

on_every_path = pytest.mark.usefixtures("instruction_set")
ALL = [
    fxq.MinMaxObserver,
    fxq.MovingAverageMinMaxObserver,
    fxq.PerChannelMinMaxObserver,
    fxq.MovingAveragePerChannelMinMaxObserver,
    fxq.HistogramObserver,
    fxq.HistogramObserver.with_args(method="percentile"),
    fxq.HistogramObserver.with_args(method="entropy"),
]


def fed(factory, *batches):
    observer = factory()
    for x in batches:
        assert observer(x) is x
    return observer


def finite_range(rows):
    rows = rows.float()
    usable = rows.isfinite()
    return (
        rows.where(usable, math.inf).amin(-1),
        rows.where(usable, -math.inf).amax(-1),
        (~usable).sum(),
    )


def state(observer):
    return observer.min_val, observer.max_val, observer.skipped


def counts(x, bins):
    """Bins of the smallest power-of-two width that fits, counted outward from zero."""
    x = x.float().flatten().double()
    x = x[x.isfinite()]
    ends = torch.cat([x, x.new_zeros(1)]).aminmax()
    for exponent in range(-126, 130):
        first, last = (int(end / 2.0**exponent) for end in map(float, ends))
        if last - first < bins:
            return torch.bincount((x / 2.0**exponent).long() - first, minlength=bins)
    raise AssertionError


def round_trip(x, observer):
    scale, zero = (v.double().reshape(-1, 1) for v in observer.calculate_qparams())
    rounded = (x.double() / scale).round() + zero
    return (rounded.clamp(observer.quant_min, observer.quant_max) - zero) * scale


@on_every_path
@given(float_tensors())
def test_min_max(x):
    assert_same(state(fed(fxq.MinMaxObserver, x)), finite_range(x.flatten()))


@on_every_path
@given(float_tensors(min_dims=1), st.integers(-3, 2))
def test_per_channel_min_max(x, axis):
    axis = axis % x.dim() - (x.dim() if axis < 0 else 0)
    observer = fed(fxq.PerChannelMinMaxObserver.with_args(ch_axis=axis), x)
    assert_same(state(observer), finite_range(x.movedim(axis, 0).reshape(x.size(axis), -1)))


@on_every_path
@given(st.lists(float_tensors(), min_size=1, max_size=3), st.sampled_from([4, 100, 2048]))
def test_histogram_is_that_of_all_the_data_at_once(batches, bins):
    observer = fed(fxq.HistogramObserver.with_args(bins=bins), *batches)
    everything = torch.cat([x.float().flatten() for x in batches])
    assert_same(observer.histogram, counts(everything, bins))
    assert_same(state(observer), finite_range(everything))


@on_every_path
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensors_in_any_layout(dtype, threads, set_threads):
    set_threads(threads)
    x = torch.randn(3, 37, 41, 43).to(dtype)
    x[1, 5, 7, 9], x[2, 36, 40, 42] = math.nan, -math.inf
    views = [
        x,
        x.to(memory_format=torch.channels_last),
        x[:, :, ::2, 1:],
        x[1:2].expand(2, -1, -1, -1),
    ]
    for view in views:
        assert_same(state(fed(fxq.MinMaxObserver, view)), finite_range(view.flatten()))
        assert_same(fed(fxq.HistogramObserver, view).histogram, counts(view, 2048))
        observer = fed(fxq.PerChannelMinMaxObserver.with_args(ch_axis=1), view)
        assert_same(state(observer), finite_range(view.movedim(1, 0).flatten(1)))


@pytest.mark.parametrize("factory", ALL)
def test_channels_last_is_read_without_a_copy(factory):
    x, observer = torch.randn(4, 32, 28, 28).to(memory_format=torch.channels_last), factory()
    with torch.profiler.profile(profile_memory=True) as profile:
        observer(x)
    assert max(event.cpu_memory_usage for event in profile.events()) < x.numel() / 10


def test_moving_averages_start_at_the_first_batch():
    batches = torch.tensor([[-1.0, 2], [0, 1]]), torch.tensor([[-5.0, 10], [math.nan, math.nan]])
    whole = fed(fxq.MovingAverageMinMaxObserver.with_args(averaging_constant=0.25), *batches)
    assert (whole.min_val, whole.max_val) == (-2, 4)
    rows = fed(
        fxq.MovingAveragePerChannelMinMaxObserver.with_args(averaging_constant=0.25), *batches
    )
    assert (rows.min_val.tolist(), rows.max_val.tolist()) == ([-2, 0], [4, 1])


@pytest.mark.parametrize(
    "arguments, scale, zero_point",
    [
        ({}, 4 / 255, 64),
        ({"dtype": torch.int8}, 4 / 255, -64),
        ({"reduce_range": True}, 4 / 127, 32),
        ({"quant_max": 15}, 4 / 15, 4),
        ({"qscheme": "per_tensor_symmetric"}, 3 / 127, 128),
        ({"dtype": torch.int8, "qscheme": "per_tensor_symmetric"}, 3 / 127, 0),
    ],
)
def test_qparams(arguments, scale, zero_point):
    observer = fed(fxq.MinMaxObserver.with_args(**arguments), torch.tensor([-1.0, 3]))
    assert_same(
        observer.calculate_qparams(), (torch.tensor([scale]), torch.tensor([zero_point]).int())
    )


@pytest.mark.parametrize("factory", ALL)
@pytest.mark.parametrize("size", [1e-36, 1e-9, 1, 3e38])
@pytest.mark.parametrize("constant", [False, True])
def test_any_magnitude_gives_a_usable_scale(factory, size, constant):
    x = (torch.ones(2, 4000) if constant else torch.rand(2, 4000) * 2 - 1) * size
    observer = fed(factory, torch.empty(2, 0), x)
    assert (round_trip(x, observer) - x).norm() < 0.02 * x.double().norm()


@pytest.mark.parametrize("factory", ALL)
@pytest.mark.parametrize("x", [torch.empty(0), torch.zeros(2, 3), torch.full((2, 3), math.nan)])
def test_data_that_says_nothing_gives_the_unit_scale(factory, x):
    scale, zero_point = fed(factory, x).calculate_qparams()
    assert (scale == 1).all() and (zero_point == 0).all()


@pytest.mark.parametrize("quant_max", [15, 255])
@pytest.mark.parametrize("qscheme", ["per_tensor_affine", "per_tensor_symmetric"])
@pytest.mark.parametrize("shape", [torch.clone, torch.relu, lambda x: x**3, lambda x: x.exp() - 2])
def test_mse_search_is_as_good_as_trying_every_range(shape, qscheme, quant_max):
    x, options = shape(torch.randn(1, 20_000)), {"qscheme": qscheme, "quant_max": quant_max}

    def error(factory, data):
        return (round_trip(x, fed(factory.with_args(**options), data)) - x).square().sum()

    shares = torch.linspace(0.1, 1, 19)
    ranges = (torch.stack([a * x.min(), b * x.max()]) for a in shares for b in shares)
    best = min(error(fxq.MinMaxObserver, ends) for ends in ranges)
    # With few levels most of a peaked distribution rounds to zero, which the search does not model.
    assert error(fxq.HistogramObserver, x) < (1.05 if quant_max == 255 else 1.3) * best


def test_percentile_search():
    x = torch.randn(100_000)
    observer = fed(fxq.HistogramObserver.with_args(method="percentile", percentile=99), x)
    assert observer.chosen_range() == pytest.approx(
        x.quantile(torch.tensor([0.01, 0.99])).tolist(), abs=0.01
    )


def test_entropy_search_drops_outliers_and_keeps_the_bulk():
    x = torch.cat([torch.randn(200_000), torch.tensor([25.0, -20])])
    low, high = fed(fxq.HistogramObserver.with_args(method="entropy"), x).chosen_range()
    assert 3 < high < 8 and 3 < -low < 8


def test_threads_can_share_an_observer():
    batches, observer = [torch.randn(50_000) * (1 + i) for i in range(24)], fxq.HistogramObserver()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(observer, batches))
    assert_same(observer.histogram, counts(torch.cat(batches), 2048))


@pytest.mark.parametrize("factory", ALL)
def test_state_survives_loading_copying_and_casting(factory):
    observer, fresh = fed(factory, torch.randn(3, 50, requires_grad=True)), factory()
    fresh.load_state_dict(observer.state_dict())
    for other in (fresh, copy.deepcopy(observer).half()):
        assert_same(other.calculate_qparams(), observer.calculate_qparams())


@pytest.mark.parametrize(
    "action, error, message",
    [
        (
            lambda: fxq.MinMaxObserver(dtype=torch.float16),
            fxq.ConfigError,
            "torch.uint8 or torch.int8",
        ),
        (lambda: fxq.MinMaxObserver(quant_max=300), fxq.ConfigError, "quant_max=300"),
        (lambda: fxq.MinMaxObserver(qscheme="per_channel_affine"), fxq.ConfigError, "per_tensor"),
        (lambda: fxq.HistogramObserver(method="entrpy"), fxq.ConfigError, "Did you mean 'entropy'"),
        (lambda: fed(fxq.MinMaxObserver, torch.arange(3)), fxq.CalibrationError, "not torch.int64"),
        (
            lambda: fed(ALL[2], torch.ones(2), torch.ones(3)),
            fxq.CalibrationError,
            "expects 2 channels",
        ),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()
