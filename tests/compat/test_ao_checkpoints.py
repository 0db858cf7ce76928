"""A checkpoint of torch.ao's training loads with its weights, norms and ranges."""

import pytest
import torch
import torchvision

import fxq
from helpers import assert_same, sqnr

ao = pytest.importorskip("torch.ao.quantization")
quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
MODELS = {
    "resnet18": {},
    "mobilenet_v2": {"width_mult": 0.25},
    "mobilenet_v3_small": {},
    "squeezenet1_1": {},
    "shufflenet_v2_x0_5": {},
    "regnet_y_400mf": {},
}


def trained_by_torch_ao(name, mapping):
    x = torch.randn(4, 3, 64, 64)
    old, new = (torchvision.models.get_model(name, num_classes=8, **MODELS[name]) for _ in range(2))
    old = quantize_fx.prepare_qat_fx(old, mapping, (x,))
    for _ in range(3):
        old(x)
    return (
        old.eval(),
        fxq.prepare_qat_fx(new, fxq.get_default_qat_qconfig_mapping(), (x,)),
        x,
    )


@pytest.mark.parametrize("name", MODELS)
def test_weights_norms_and_ranges_carry_over(name):
    old, new, x = trained_by_torch_ao(name, ao.get_default_qat_qconfig_mapping())
    new.load_state_dict(old.state_dict())
    theirs = {
        str(node.args[0].target): old.get_submodule(node.target).activation_post_process
        for node in old.graph.nodes
        if "activation_post_process" in str(node.target) and node.args[0].op == "call_module"
    }
    first = next(m for m in new.modules() if isinstance(m, fxq.FakeQuantize))
    assert_same(
        first.activation_post_process.max_val,
        old.activation_post_process_0.activation_post_process.max_val,
    )
    ends = {float(observer.max_val) for observer in theirs.values() if hasattr(observer, "max_val")}
    ours = [m.activation_post_process for m in new.modules() if isinstance(m, fxq.FakeQuantize)]
    assert sum(float(observer.max_val.max()) in {*ends, 6} for observer in ours) > len(ours) / 2
    fxq.convert_fx(new)
    old.apply(ao.disable_observer).apply(ao.disable_fake_quant)
    assert sqnr(new.eval().apply(fxq.disable_fake_quant)(x), old(x)) > 80


def test_ranges_that_cannot_be_placed_are_left_out():
    mapping = ao.get_default_qat_qconfig_mapping().set_module_name("fc", None)
    old, new, _ = trained_by_torch_ao("resnet18", mapping)
    with pytest.warns(fxq.FxqWarning, match="its ranges do not fit"):
        new.load_state_dict(old.state_dict())
    assert_same(new.bn1.running_var, old.conv1.bn.running_var)
    with pytest.raises(fxq.CalibrationError, match="saw no data"):
        fxq.convert_fx(new)
