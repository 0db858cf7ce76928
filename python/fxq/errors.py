"""Every error and warning of fxq's own."""

import difflib
import importlib
import sys
import traceback
import warnings
from collections.abc import Iterable
from types import UnionType
from typing import Any

_INNER_PACKAGES = ("fxq", "torch", "contextlib")


class FxqError(Exception):
    """The base of all fxq errors."""


class ConfigError(FxqError, ValueError):
    """An argument or a configuration is malformed, or does not fit the model."""


class CaptureError(FxqError, ValueError):
    """The model or its example cannot be used."""


class CalibrationError(FxqError, RuntimeError):
    """Calibration data is missing or unusable."""


class InputError(FxqError, ValueError):
    """A traced model was called in a way that its graph does not cover."""


class FileError(FxqError, ValueError):
    """A model cannot be written as a file, or a file cannot be read into this model."""


class AccuracyError(FxqError, RuntimeError):
    """No model that was tried is good enough. `best` is the closest, as it would be returned."""

    best: object = None


class FxqWarning(UserWarning):
    """The result is usable, but probably not what was wanted."""


def warn(message: str) -> None:
    """Points at the user's line, however deep in fxq or torch this is called."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    depth = next((i for i, name in enumerate(packages) if name not in _INNER_PACKAGES), 0)
    warnings.warn(message, FxqWarning, stacklevel=depth + 1)


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else the first few."""
    words = list(known)
    nearest = difflib.get_close_matches(str(word), words, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, words[:12])) + (", ..." if len(words) > 12 else "")
    return f"Choose from {listed}." if words else "There are none to choose from."


def check_choice(what: str, word: object, known: Iterable[str]) -> None:
    words = list(known)
    if word not in words:
        raise ConfigError(f"Unknown {what}: {word!r}. {suggestion(word, words)}")


def check_type(
    what: str, value: object, expected: type | UnionType | tuple[type, ...], wanted: str
) -> None:
    if not isinstance(value, expected):
        raise ConfigError(f"{what} must be {wanted}, not {type(value).__name__} {value!r:.60}.")


def required(package: str) -> Any:
    """Imports an optional package."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        name = (error.name or package).replace("_", "-")
        raise ConfigError(f"This needs a package that is missing: pip install {name}") from error
