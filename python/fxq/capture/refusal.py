"""How tracing gives up on a module."""

import os
import traceback
from collections.abc import Iterable
from types import FrameType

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


class Refusal(BaseException):
    """Not an Exception, so that the model's own `except Exception` cannot swallow it.

    The reason completes the sentence "It was not traced because it ...".
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    @classmethod
    def here(cls, reason: str) -> "Refusal":
        return cls(reason + _location(traceback.walk_stack(None)))

    @classmethod
    def of(cls, error: BaseException) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        where = _location(reversed(list(traceback.walk_tb(error.__traceback__))))
        first_line = str(error).partition("\n")[0]
        return cls(f"raised {type(error).__name__} when traced: {first_line:.100}{where}")
