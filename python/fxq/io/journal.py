"""The finished steps of a long job, in files from which it can go on."""

from pathlib import Path

import safetensors.torch
from torch import Tensor

from fxq.io.drafts import replacing
from fxq.io.shards import stored_in
from fxq.ops.paging import mapped


def _mapped(path: Path) -> dict[str, Tensor]:
    found = stored_in(path)
    with path.open("rb") as file:
        return dict(zip(found, mapped(file, [each.region for each in found.values()]), strict=True))


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, step: str) -> Path:
        return self.folder / f"{step}.step"

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob(self._path("*").name))

    def read(self, step: str) -> dict[str, Tensor] | None:
        """The step's tensors, which stay in their file. None if it has not been done."""
        return _mapped(self._path(step)) if self._path(step).exists() else None

    def write(self, step: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns them as `read` does."""
        with replacing(self._path(step)) as draft:
            safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, draft)
        return _mapped(self._path(step))
