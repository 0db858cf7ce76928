"""The folder that a long job writes. It loads only once it is whole, and the job resumes in it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxq.errors import FileError
from fxq.io.journal import Journal
from fxq.io.shards import write_json

_WORK, _RECORD, _CONFIG = ".fxq-work", "fxq_job.json", "config.json"


def _record_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / _RECORD).read_bytes()))
    return {}


def in_gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def check_room(folder: Path, needed: int, way_out: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise FileError(
            f"This needs about {in_gigabytes(needed)} in {str(folder)!r} while it runs, and "
            f"{in_gigabytes(free)} is free. Make room, or {way_out}."
        )


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / _WORK
        self.journal, self.draft = Journal(self.work), self.work / "result"
        self._job, self._is_done = "", False

    def _refuse(self, problem: str) -> FileError:
        return FileError(f"{str(self.folder)!r} {problem}. Name a new or an empty folder.")

    def _check_is_ours(self) -> None:
        files = _record_in(self.folder).get("files", ())
        others = {path.name for path in self.folder.iterdir()} - {_WORK, *files}
        if others and not (files and (self.folder / _CONFIG).exists()):
            raise self._refuse(f"has other files, such as {min(others)!r}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """If the job fails before it has a step to go on from, nothing is left."""
        made = [path for path in (self.folder, *self.folder.parents) if not os.path.exists(path)]
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._check_is_ours()
                self.work.mkdir(exist_ok=True)
                fcntl.flock(
                    stack.enter_context((self.work / "lock").open("w")),
                    fcntl.LOCK_EX | fcntl.LOCK_NB,
                )
            except BlockingIOError:
                raise self._refuse("is being written by another process") from None
            except OSError as error:
                raise self._refuse(f"cannot be written: {error.strerror}") from error
            try:
                yield
            finally:
                if self._is_done or not self.journal.size():
                    shutil.rmtree(self.work)
                    for path in made:
                        with contextlib.suppress(OSError):
                            path.rmdir()

    def check_room(self, needed: int) -> None:
        if (self.folder / _CONFIG).exists():
            return
        shutil.rmtree(self.draft, ignore_errors=True)
        check_room(self.folder, needed - self.journal.size(), "name a folder on another disk")

    def start(self, job: str) -> dict[str, Any] | None:
        """`job` stands for all that the result depends on. Returns its report, if it is done."""
        self._job, record = job, _record_in(self.folder)
        if record and record.get("job") != job:
            raise self._refuse("holds a model from another source, other data or other options")
        if record and (self.folder / _CONFIG).exists():
            for name in (name for name in record["files"] if not (self.folder / name).exists()):
                raise self._refuse(f"held this model, but has lost {name!r}")
            self._is_done = True
            return record["report"]
        if self.journal.size() and _record_in(self.work).get("job") != job:
            raise FileError(
                f"{str(self.folder)!r} holds an unfinished job with another source, other data or "
                "other options. Run that one again, or delete the folder."
            )
        for name in sorted(record.get("files", ()), key=_RECORD.__eq__):
            path = self.folder / Path(name).name
            shutil.rmtree(path) if path.is_dir() and name != ".." else path.unlink(missing_ok=True)
        write_json(self.work / _RECORD, {"job": job})
        return None

    def publish(self, report: dict[str, Any]) -> None:
        """Moves the draft's files in. Nothing loads a folder without its config, which is last."""
        names = sorted({path.name for path in self.draft.iterdir()} - {_CONFIG})
        names = [_RECORD, *names, _CONFIG]
        write_json(self.draft / _RECORD, {"job": self._job, "files": names, "report": report})
        for name in (name for name in names if os.path.lexists(self.folder / name)):
            raise FileError(
                f"{name!r} has appeared in {str(self.folder)!r}. Move it away, and run this again."
            )
        for name in names:
            (self.draft / name).rename(self.folder / name)
        self._is_done = True
