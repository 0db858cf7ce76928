"""Notes where a model's own Python branches on a size, while torch exports it.

torch folds a test such as `width > 6` into that size's range, where it looks like the least input
of a conv. An ONNX file has no ranges, so it would take the example's branch at every size.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import sympy
import torch

from fxq._torch import symbol_of
from fxq.locks import Lock

_PATCHING = Lock()
# For a single query it drops a causal mask and regroups the heads, which changes no result.
_HARMLESS = ("transformers.integrations.sdpa_attention", "sdpa_attention_forward")


def is_the_models(frame: FrameType) -> bool:
    if (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "_"):
        return False  # what torch generates to check a program's inputs against their ranges
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "fxq")


def _is_the_models_branch(test: Any) -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals is vars(torch):  # such as `SymInt.__bool__`
        frame = frame.f_back
    place = frame.f_globals.get("__name__"), frame.f_code.co_name
    is_harmless = place == _HARMLESS and isinstance(test, sympy.Gt | sympy.Eq) and test.rhs == 1
    return is_the_models(frame) and not is_harmless


@contextlib.contextmanager
def noting_branches() -> Iterator[set[Any]]:
    """Gives a set that fills with the conditions on sizes which held for the model's code."""
    found, thread = set[Any](), threading.get_ident()

    def truth(condition: torch.SymBool) -> bool:
        result = torchs(condition)
        if threading.get_ident() == thread and _is_the_models_branch(
            test := symbol_of(condition.node)
        ):
            found.add(test if result else sympy.Not(test))
        return result

    with _PATCHING.held():
        torchs = torch.SymBool.__bool__
        torch.SymBool.__bool__ = truth  # type: ignore[method-assign, assignment]
        try:
            yield found
        finally:
            torch.SymBool.__bool__ = torchs  # type: ignore[method-assign]
