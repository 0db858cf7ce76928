"""What a binding needs to know of the torch that it is for."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# The minor versions that a release's wheels hold a binding for, oldest first.
KNOWN = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_NAMED = {"all": KNOWN, "oldest": KNOWN[:1], "newest": KNOWN[-1:]}


def minors_in(text: str) -> list[str]:
    """The minor versions in a list such as "2.12,newest"."""
    minors: list[str] = []
    for word in text.replace(",", " ").split():
        if version := re.match(r"\d+\.\d+", word):
            minors.append(version[0])
        elif word in _NAMED:
            minors += _NAMED[word]
        else:
            raise ValueError(
                f"{word!r} is not a version such as 2.14, or one of {', '.join(_NAMED)}."
            )
    return minors


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Reads a torch without importing it, so it may be for another machine."""
        facts = runpy.run_path(str(folder / "version.py"))
        return cls(folder, facts["__version__"], facts["git_version"])

    @classmethod
    def running(cls) -> Self:
        import torch  # which a build of the wheel does not have

        return cls(Path(torch.__path__[0]), str(torch.__version__), torch.version.git_version)

    @property
    def is_too_old(self) -> bool:
        ours, theirs = (re.findall(r"\d+", version)[:2] for version in (KNOWN[0], self.version))
        return list(map(int, theirs)) < list(map(int, ours))

    @property
    def abi(self) -> str:
        """A name that all torches with these headers share.

        The releases of a minor version do, CPU or CUDA. A nightly or a build from source, such
        as 2.14.0a0, may be any commit.
        """
        release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", self.version)
        return release[1] if release else f"{self.version.partition('+')[0]}-{self.commit[:10]}"
