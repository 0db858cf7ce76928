"""The kernels as Python sees them, and their definitions in plain PyTorch."""

from fxq.ops import native as native  # isort: skip  (it defines the ops that the rest add to)
from fxq.ops import devices as devices
from fxq.ops import lazy_devices as lazy_devices
from fxq.ops import shapes as shapes
