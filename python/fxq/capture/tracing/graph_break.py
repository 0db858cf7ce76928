"""Graph breaks: how tracing gives up on a module, and leaves it to Python."""

import os
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Self

import torch

_OWN_CODE = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)


def _location(frames: Iterable[tuple[FrameType, int]]) -> str:
    for frame, line in frames:
        file = frame.f_code.co_filename
        if not file.startswith((*_OWN_CODE, "<")) and "contextlib" not in file:
            return f" ({os.path.basename(file)}:{line})"
    return ""


class GraphBreak(BaseException):
    """Stops a trace. It is no Exception, so the model's `except Exception` cannot swallow it.

    The reason completes the sentence "It was not traced because it ...".
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    @classmethod
    def here(cls, reason: str) -> Self:
        return cls(reason + _location(traceback.walk_stack(None)))

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, cls):
            return error
        where = _location(reversed(list(traceback.walk_tb(error.__traceback__))))
        first_line = str(error).partition("\n")[0]
        return cls(f"raised {type(error).__name__} when traced: {first_line:.100}{where}")
