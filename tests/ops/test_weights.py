import torch
from hypothesis import given
from hypothesis import strategies as st

from fxq.ops.weights import _limit_pairs, least_scale_for_bias, quantize_weight
from helpers import seeds


def largest_pair(qdata):
    rows = qdata.movedim(1, -1).flatten(1).tolist()
    return max(abs(sum(row[k : k + 2])) for row in rows for k in range(0, len(row), 2))


@given(
    seeds(), st.lists(st.integers(1, 7), min_size=2, max_size=5), st.floats(-3, 3), st.booleans()
)
def test_weights_obey_the_pair_limit_and_stay_near(seed, shape, mean, per_channel):
    weight = torch.randn(shape) + mean
    scale = weight.flatten(1).abs().amax(1) / 127
    qdata, chosen = quantize_weight(weight, scale, 127, pair_limit=True, per_channel=per_channel)
    assert largest_pair(qdata) <= 128
    assert (chosen >= scale).all() and (chosen <= 2 * (scale if per_channel else scale.max())).all()
    assert (qdata.flatten(1) - weight.flatten(1) / chosen[:, None]).abs().max() <= 0.501


def test_the_limit_holds_on_the_integers_whatever_the_scale():
    rounded = torch.tensor([[[127.0, 127], [-127, -4], [65, 64], [127, -127]]])
    assert _limit_pairs(rounded).tolist() == [[[64, 64], [-126, -2], [65, 63], [127, -127]]]


def test_opposite_signs_and_unlimited_weights_keep_all_eight_bits():
    one = torch.tensor([1 / 127])
    assert quantize_weight(torch.tensor([[1.0, -1]]), one, 127, pair_limit=True)[0].tolist() == [
        [127, -127]
    ]
    assert quantize_weight(torch.tensor([[1.0, 1]]), one, 127, pair_limit=False)[0].tolist() == [
        [127, 127]
    ]


def test_a_huge_layer_cannot_overflow_int32():
    qdata, _ = quantize_weight(
        torch.ones(1, 200_000), torch.tensor([1 / 127]), 127, pair_limit=True
    )
    assert 2**29 < 255 * qdata.sum() < 2**30


def test_the_bias_fits_its_half_of_int32():
    bias, input_scale = torch.tensor([5.0, -1e9]), torch.tensor(1e-7)
    integer = (bias / (input_scale * least_scale_for_bias(bias, input_scale))).abs()
    assert (integer <= 2**30).all() and (integer > 0.99 * 2**30).all()
