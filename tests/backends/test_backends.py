import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxq
from helpers import VECTOR, called, chain, checked, conv, int8, linear, norm, small_cnn

INT8 = {
    "input_dtype": torch.uint8,
    "weight_dtype": torch.int8,
    "bias_dtype": torch.float32,
    "output_dtype": torch.uint8,
}
OWN, SHARED = fxq.ObservationType


def backend(*patterns, observation=OWN, **dtypes):
    entry = {"observation_type": observation, "dtype_configs": [{**INT8, **dtypes}]}
    return {"name": "mine", "configs": [{"pattern": pattern, **entry} for pattern in patterns]}


@pytest.mark.parametrize("form", [dict, fxq.BackendConfig.from_dict])
@pytest.mark.parametrize("spelling", [nn.Linear, F.linear])
def test_with_only_linear_listed_convs_stay_float(form, spelling):
    quantized = checked(small_cnn(), backend_config=form(backend(spelling)))
    floats = ["Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d", "Conv2d", "Flatten"]
    assert called(quantized) == [*floats, "Quantize", "Int8Linear"]
    assert "the backend config has no int8 conv2d" in str(fxq.summary(quantized))


def test_only_listed_chains_are_fused():
    config = backend(nn.Conv2d, (nn.Conv2d, nn.BatchNorm2d))
    quantized = checked(chain(conv(), norm(), nn.ReLU()), backend_config=config)
    assert called(quantized) == ["Quantize", "Int8Conv", "ReLU"]


def test_a_float_output_dtype_ends_the_region():
    config = backend(nn.Linear, output_dtype=torch.float32)
    quantized = checked(chain(linear(), linear()), VECTOR, backend_config=config)
    assert called(quantized) == ["Quantize", "Int8Linear"] * 2


@pytest.mark.parametrize("observation", [OWN, SHARED])
def test_the_observation_type_decides_whether_a_pool_shares_its_qparams(observation):
    config = backend(nn.Conv2d)
    config["configs"] += backend(nn.AvgPool2d, observation=observation)["configs"]
    pool = int8(checked(chain(conv(), nn.AvgPool2d(2), conv()), backend_config=config), 1)
    assert torch.equal(pool.input_grid, pool.output_grid) == (observation is SHARED)


@pytest.mark.parametrize("pair_limit, largest", [(True, 64), (False, 127)])
def test_the_pair_limit_can_be_lifted(pair_limit, largest):
    model = chain(linear())
    nn.init.ones_(model[0].weight)
    quantized = checked(model, VECTOR, backend_config=backend(nn.Linear, pair_limit=pair_limit))
    assert int8(quantized, "0").weight_int8.max() == largest


def test_the_native_config_is_data():
    data = fxq.get_native_backend_config_dict()
    assert fxq.BackendConfig.from_dict(data).to_dict() == data
    entries = {entry["pattern"]: entry for entry in data["configs"]}
    assert entries[nn.Conv3d, nn.BatchNorm3d, torch.add, nn.ReLU6]["dtype_configs"] == [
        {**INT8, "per_channel_input": True}
    ]
    assert entries[nn.MaxPool2d]["observation_type"] is SHARED


@pytest.mark.parametrize(
    "config, message",
    [
        ({"config": []}, "Did you mean 'configs'"),
        ({"configs": [{"patern": nn.Linear}]}, "Did you mean 'pattern'"),
        ({"configs": [{}]}, "needs a 'pattern'"),
        (backend(nn.Linear, input_type=torch.uint8), "Did you mean 'input_dtype'"),
        (backend(nn.Linear, weight_dtype=torch.int16), "weight_dtype must be"),
        (backend(nn.Linear, observation="own"), "must be an ObservationType"),
        (backend(nn.Softmax), "no int8 form of .*Softmax"),
        (backend((nn.ReLU, nn.Linear)), "in the order that they run"),
    ],
)
def test_bad_backend_configs(config, message):
    with pytest.raises(fxq.ConfigError, match=message):
        checked(small_cnn(), backend_config=config)
