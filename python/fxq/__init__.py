"""Graph mode int8 quantization for PyTorch.

The names here are the public API, with those of `fxq.testing`. Other submodules are private.
"""

from importlib.metadata import version as _version

from fxq import _C  # noqa: F401  (first, so that an unknown torch gets its error and no other)
from fxq.analysis.inspection import layer_map, qconfig_map, scope_map
from fxq.analysis.summary import summary
from fxq.api.analysis import autotune, compare
from fxq.api.calibration import (
    calibrate,
    compensate,
    correct_bias,
    equalize,
    get_observer_state_dict,
    load_observer_state_dict,
    search_ranges,
    smooth,
)
from fxq.api.convert import convert_fx, convert_to_reference_fx
from fxq.api.files import export_onnx, load, save
from fxq.api.prepare import fuse_fx, prepare_fx, prepare_qat_fx
from fxq.api.quantize import quantize
from fxq.api.quantizer import Quantizer
from fxq.backends.config import BackendConfig, BackendPatternConfig, DTypeConfig, ObservationType
from fxq.backends.native import get_native_backend_config, get_native_backend_config_dict
from fxq.capture.adapters import register_adapter
from fxq.config.custom import ConvertCustomConfig, PrepareCustomConfig
from fxq.config.mapping import (
    QConfigMapping,
    get_default_qat_qconfig_mapping,
    get_default_qconfig_mapping,
)
from fxq.config.qconfig import (
    QConfig,
    default_dynamic_qconfig,
    default_fake_quant,
    default_observer,
    default_qat_qconfig,
    default_qconfig,
    default_weight_observer,
    float_qparams_weight_only_qconfig,
    get_default_qat_qconfig,
    get_default_qconfig,
    get_weight_only_qconfig,
)
from fxq.distributed.training import sync_ranges
from fxq.errors import (
    AccuracyError,
    CalibrationError,
    CaptureError,
    ConfigError,
    FileError,
    FxqError,
    FxqWarning,
    InputError,
)
from fxq.io.migrations.pickles import accept_old_pickles as _accept_old_pickles
from fxq.ir.metadata import Scope
from fxq.observers import (
    FakeQuantize,
    HistogramObserver,
    LearnableFakeQuantize,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    ObserverBase,
    PerChannelMinMaxObserver,
)
from fxq.ops.native import engines
from fxq.pretrained.loading import load_pretrained
from fxq.pretrained.quantizing import quantize_pretrained
from fxq.pretrained.registration import register_with_transformers as _register_with_transformers
from fxq.runtime.training import (
    disable_fake_quant,
    disable_observer,
    enable_fake_quant,
    enable_observer,
    freeze_bn_stats,
    update_bn_stats,
)

__version__ = _version("fxq")
_register_with_transformers()
_accept_old_pickles()

__all__ = [
    "AccuracyError",
    "BackendConfig",
    "BackendPatternConfig",
    "CalibrationError",
    "CaptureError",
    "ConfigError",
    "ConvertCustomConfig",
    "DTypeConfig",
    "FakeQuantize",
    "FileError",
    "FxqError",
    "FxqWarning",
    "HistogramObserver",
    "InputError",
    "LearnableFakeQuantize",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "ObservationType",
    "ObserverBase",
    "PerChannelMinMaxObserver",
    "PrepareCustomConfig",
    "QConfig",
    "QConfigMapping",
    "Quantizer",
    "Scope",
    "autotune",
    "calibrate",
    "compare",
    "compensate",
    "convert_fx",
    "convert_to_reference_fx",
    "correct_bias",
    "default_dynamic_qconfig",
    "default_fake_quant",
    "default_observer",
    "default_qat_qconfig",
    "default_qconfig",
    "default_weight_observer",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
    "engines",
    "equalize",
    "export_onnx",
    "float_qparams_weight_only_qconfig",
    "freeze_bn_stats",
    "fuse_fx",
    "get_default_qat_qconfig",
    "get_default_qat_qconfig_mapping",
    "get_default_qconfig",
    "get_default_qconfig_mapping",
    "get_native_backend_config",
    "get_native_backend_config_dict",
    "get_observer_state_dict",
    "get_weight_only_qconfig",
    "layer_map",
    "load",
    "load_observer_state_dict",
    "load_pretrained",
    "prepare_fx",
    "prepare_qat_fx",
    "qconfig_map",
    "quantize",
    "quantize_pretrained",
    "register_adapter",
    "save",
    "scope_map",
    "search_ranges",
    "smooth",
    "summary",
    "sync_ranges",
    "update_bn_stats",
]
