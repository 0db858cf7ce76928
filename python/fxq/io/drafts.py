"""Replaces a file in one step, and clears away the drafts of writers that were killed."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import safetensors

from fxq.errors import FileError

_PREFIX, _SUFFIX = ".fxq-", ".tmp"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """A live writer holds a lock on its draft, which the system lifts when the writer dies."""
    for draft in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError), _opened(draft) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextlib.contextmanager
def _workroom(folder: Path) -> Iterator[Path]:
    """A folder, since a library may put a draft of its own beside the file that it is given."""
    while True:
        room = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, folder))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, room, ignore_errors=True)
            with contextlib.suppress(OSError):  # then nobody can lock it to sweep it either
                fcntl.flock(stack.enter_context(_opened(room)), fcntl.LOCK_EX)
            if room.exists():  # or else another writer swept it before it was locked
                yield room
                return


@contextlib.contextmanager
def in_utf8(path: Path) -> Iterator[Path]:
    """Another name for a file or a folder, if its own is bytes that safetensors cannot take."""
    if os.fspath(path).encode(errors="ignore") == os.fsencode(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, "link")).symlink_to(path.absolute())
        yield link


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to. Its file takes the place of `path` only if the block ends well."""
    target = Path(os.path.realpath(path))
    is_folder = target.is_dir() or os.fspath(path).endswith(os.sep)
    if is_folder or not target.parent.is_dir():
        problem = "is a folder" if is_folder else "is in a folder that does not exist"
        raise FileError(f"Cannot write {os.fspath(path)!r}: it {problem}.")
    try:
        _sweep(target.parent)
        with _workroom(target.parent) as room, in_utf8(room) as named:
            (draft := room / "draft").touch()
            mode = (
                draft.stat().st_mode
            )  # a writer may replace the file by one that only we can read
            yield named / draft.name
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(target, draft) if target.exists() else draft.chmod(mode)
            draft.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot write {os.fspath(path)!r}, so it is as it was: {error}") from error
