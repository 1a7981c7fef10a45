"""Share a directory safely: one writer at a time, and no half-written files."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout


@contextmanager
def directory_lock(directory: Path, *, wait: bool = True) -> Iterator[None]:
    """Create `directory` and hold its lock. The system frees the lock if its holder is killed.

    If another process holds it, wait, or with `wait=False` raise BlockingIOError.
    """
    lock = FileLock(directory / ".lock")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()  # fail now, not at the first save
        lock.acquire(timeout=-1 if wait else 0)
    except Timeout:
        raise BlockingIOError(f"{directory} is in use by another job") from None
    except OSError as error:
        raise OSError(f"cannot write to {directory} ({error.strerror})") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def run_folder(output: Path | None, runs: Path, checkpoints: str, resume: bool) -> Iterator[Path]:
    """Choose a run's folder and hold its lock: `output`, or else a numbered folder in `runs`.

    A resumed run's folder must hold a file that matches the pattern `checkpoints`, and a new
    run's must not.
    """
    with ExitStack() as stack:
        try:
            folder = output or (
                newest_run(runs, checkpoints) or runs if resume else _new_folder(runs)
            )
            if resume and not any(folder.glob(checkpoints)):
                raise ValueError(f"--resume found no checkpoint in {folder}; check --output")
            stack.enter_context(directory_lock(folder, wait=False))
        except OSError as error:
            raise OSError(f"{error}; choose another --output") from error
        if not resume and any(folder.glob(checkpoints)):
            raise FileExistsError(
                f"{folder} already holds a checkpoint; train on with --resume, "
                "or choose another --output"
            )
        remove_leftovers(folder)
        yield folder


def newest_run(runs: Path, checkpoints: str) -> Path | None:
    """The highest-numbered folder that holds a file matching `checkpoints`."""
    trained = [path for path in _numbered(runs) if any(path.glob(checkpoints))]
    return trained[-1] if trained else None


def _numbered(runs: Path) -> list[Path]:
    return sorted((p for p in runs.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _new_folder(runs: Path) -> Path:
    runs.mkdir(parents=True, exist_ok=True)
    number = max((int(path.name) for path in _numbered(runs)), default=0) + 1
    while True:
        try:
            (runs / str(number)).mkdir()
            return runs / str(number)
        except FileExistsError:  # another job has just taken this number
            number += 1


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")  # one per writer
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(directory: Path) -> None:
    """Delete the temporary files of killed writers. Call it only while nobody writes there."""
    for path in directory.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        path.unlink(missing_ok=True)
