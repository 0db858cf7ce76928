"""Names that the first release's pickles hold. `migrations.py` brings their state up to date."""

from fxq.nn.int8 import Quantize

FittedQuantize = CheckedQuantize = Quantize
