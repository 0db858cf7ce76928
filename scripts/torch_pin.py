"""Chooses the torch to build against, and pins its minor version in the wheel's metadata.

scikit-build-core calls this class, as pyproject.toml asks. libtorch has no stable ABI.
"""

import os
import re
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from typing import Any

OLDEST, DEFAULT = (2, 13), (2, 14)

Minor = tuple[int, int]


def _minor(version: str) -> Minor:
    if not (found := re.match(r"(\d+)\.(\d+)", version)):
        raise ValueError(f"{version!r} is not a version of torch, such as 2.14.")
    return int(found[1]), int(found[2])


def _installed(distributions: Iterable[metadata.Distribution]) -> Minor | None:
    return next((_minor(distribution.version) for distribution in distributions), None)


def _requirement(minor: Minor) -> str:
    if minor < OLDEST:
        raise ValueError("fxq needs torch {}.{} or newer, not {}.{}.".format(*OLDEST, *minor))
    return "torch=={}.{}.*".format(*minor)


class Pin:
    def build_state(self, state: str) -> None:
        self.state = state

    def get_requires_for_dynamic_metadata(self, settings: Any) -> list[str]:
        if asked := os.environ.get("FXQ_TORCH"):
            return [_requirement(_minor(asked))]
        # pip hides the user's packages from an isolated build, but runs it with their Python.
        theirs = _installed(
            metadata.distributions(name="torch", path=[sysconfig.get_path("platlib")])
        )
        return [_requirement(theirs if theirs and theirs >= OLDEST else DEFAULT)]

    def dynamic_metadata(self, settings: Any, project: Any) -> dict[str, list[str]]:
        if self.state == "sdist":
            return {"dependencies": ["torch>={}.{}".format(*OLDEST), *settings["others"]]}
        if (minor := _installed(metadata.distributions(name="torch"))) is None:
            raise ValueError("Without build isolation, install torch before fxq.")
        return {"dependencies": [_requirement(minor), *settings["others"]]}

    def dynamic_wheel(self, settings: Any) -> dict[str, bool]:
        return {"dependencies": True}
