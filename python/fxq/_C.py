"""Stands for the extension that suits the running torch. Loading it registers `torch.ops.fxq`."""

import sys

from fxq_binding.loader import load

sys.modules[__name__] = load()
