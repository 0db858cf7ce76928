"""The kernels as Python sees them, and their definitions in plain PyTorch."""

from fxq.ops import native as native
