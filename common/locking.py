"""Share a directory safely: one job at a time, and no half-written files."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

PATIENCE = 3.0  # seconds for a killed job's workers to end, or a new holder to write its name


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


class FolderLock(ExitStack):
    """A run folder's lock. A new folder is removed again if a mistake leaves it empty.

    With a `job` name, the lock belongs to that job: a holder of the same name is another node,
    or a frozen worker from before a restart, and neither is a reason to stop.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        super().__init__()
        self.folder, self.job, self.held = folder, job, False

    def claim(self) -> None:
        """A job calls this before each write, since the process that held its lock may be gone."""
        owner = self.folder / ".job"
        deadline = time.monotonic() + (PATIENCE if self.job else 0)
        while not self.held:
            try:
                self.enter_context(directory_lock(self.folder, wait=False))
            except BlockingIOError:
                with suppress(FileNotFoundError):
                    if owner.read_text() == self.job:
                        return
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.1)
            else:
                self.held = True
                with atomic_write(owner) as file:
                    file.write((self.job or "").encode())

    def __enter__(self) -> FolderLock:
        is_new = not any(self.folder.glob("*"))
        try:
            self.claim()
        except OSError as error:
            raise OSError(f"{error}; choose another --output") from error
        if self.held:  # no node saves before all have started
            remove_leftovers(self.folder)
        if self.held and is_new:
            self.push(self._remove_if_unused)
        return self

    def _remove_if_unused(self, _: object, error: BaseException | None, __: object) -> None:
        names = {path.name for path in self.folder.glob("*")}
        if isinstance(error, (ImportError, OSError, ValueError)) and names <= {".lock", ".job"}:
            shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def run_folder(
    output: Path | None, runs: Path, checkpoints: str, resume: bool, example: str
) -> Iterator[Path]:
    """Choose a run's folder and hold its lock: `output`, or else a numbered folder in `runs`.

    A resumed run's folder must hold a file that matches the pattern `checkpoints`, and a new
    run's must not. Neither may hold the results of another run.
    """
    folder = output or (run_to_resume(runs, checkpoints) if resume else _new_folder(runs))
    if resume and not any(folder.glob(checkpoints)):
        raise FileNotFoundError(f"--resume found no checkpoint in {folder}; check --output")
    with FolderLock(folder):
        if not resume and any(folder.glob(checkpoints)):
            raise FileExistsError(
                f"{folder} already holds a checkpoint; continue it with --resume, "
                "or choose another --output"
            )
        refuse_other_run(folder, example, resume)
        yield folder


def refuse_other_run(folder: Path, example: str, resume: bool) -> None:
    """Keep a run from replacing the results of another, whose checkpoint it would not notice."""
    owner = read_result(folder).get("example", example)
    if owner != example or (not resume and (folder / "metrics.jsonl").exists()):
        raise FileExistsError(
            f"{folder} holds the results of another run; choose another --output, or delete it"
        )


def read_result(folder: Path) -> dict[str, Any]:
    """The folder's result.json, or nothing if it has no whole one."""
    try:
        return dict(json.loads((folder / "result.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def run_to_resume(runs: Path, checkpoints: str) -> Path:
    """The folder that --resume means by itself: the last one started, evaluations aside."""
    trained = [path for path in _numbered(runs) if any(path.glob(checkpoints))]
    if not trained:
        return runs
    for later in _numbered(runs):
        if int(later.name) > int(trained[-1].name) and not (later / "result.json").exists():
            raise FileNotFoundError(
                f"the newest run, {later}, saved nothing; start it again without --resume, "
                f"or name another, as in --resume --output {trained[-1]}"
            )
    return trained[-1]


def _numbered(runs: Path) -> list[Path]:
    return sorted((p for p in runs.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def _new_folder(runs: Path) -> Path:
    number = max((int(path.name) for path in _numbered(runs)), default=0) + 1
    while True:
        try:
            (runs / str(number)).mkdir(parents=True)
            return runs / str(number)
        except FileExistsError:  # another job has just taken this number
            number += 1
        except OSError as error:
            raise OSError(f"cannot write to {runs} ({error.strerror}); give --output") from error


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
