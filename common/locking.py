"""Share a directory safely: one job at a time, no half-written files, and no damaged ones.

Only `checked_load` imports torch, so that a program without it can use the rest.
"""

from __future__ import annotations

import copy
import hashlib
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

LOCK_TIMEOUT = 6  # seconds; a killed job's loader workers hold its lock for up to five
RESULT_FILES = ("metrics.jsonl", "result.json", "predictions.csv")
# How PyTorch words it on a GPU, on Linux and on Windows.
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|not enough memory", re.IGNORECASE)
BLANK_CHECKSUM = "sha256:" + 64 * "0"
CHECKSUM = re.compile(rb"sha256:[0-9a-f]{64}")


class DamagedFile(OSError):
    """A file that is cut short, has changed on the disk, or is not a checkpoint at all."""


@contextmanager
def folder_lock(folder: Path, job: str = "") -> Iterator[None]:
    """Create a run folder and keep other jobs out. The system frees a killed process's lock.

    If the lock's holder has the same `job` name, it is another node of this job, which is fine.
    """
    is_new = not any(folder.glob("*"))
    lock, owner = FileLock(folder / ".lock"), folder / ".job"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=LOCK_TIMEOUT)
    except Timeout:
        if not job or owner.read_text() != job:
            raise OSError(f"{folder} is in use by another job; choose another --output") from None
    except OSError as error:
        raise OSError(f"cannot write to {folder} ({error}); choose another --output") from error
    else:
        owner.write_text(job)
        for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a writer that was killed
            leftover.unlink()
    try:
        yield
    except Exception:  # a mistake in a command leaves no empty run folder behind
        if is_new and {path.name for path in folder.glob("*")} <= {".lock", ".job"}:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        lock.release()


@contextmanager
def run_folder(output: Path | None, runs: Path, checkpoints: str, resume: bool) -> Iterator[Path]:
    """Choose a run's folder and hold its lock: `output`, or else a numbered folder in `runs`.

    A resumed run's folder must hold a file that matches the pattern `checkpoints`. A new run's
    must hold neither that nor any results.
    """
    folder = output or (newest_run(runs, checkpoints) if resume else numbered_folder(runs))
    if resume and not any(folder.glob(checkpoints)):
        raise FileNotFoundError(f"--resume found no checkpoint in {folder}; check --output")
    with folder_lock(folder):
        if not resume and any(folder.glob(checkpoints)):
            raise FileExistsError(
                f"{folder} already holds a checkpoint; continue it with --resume, "
                "or choose another --output"
            )
        if not resume:
            refuse_results(folder)
        yield folder


def refuse_results(folder: Path) -> None:
    """A new run or an evaluation must not replace what another has written."""
    for name in RESULT_FILES:
        if (folder / name).exists():
            raise FileExistsError(f"{folder} already holds a {name}; choose another --output")


def numbered_folder(runs: Path) -> Path:
    """Create the next of runs/1, runs/2... that no other job has taken."""
    runs.mkdir(parents=True, exist_ok=True)
    number = max(_numbers(runs), default=0) + 1
    while True:
        try:
            (runs / str(number)).mkdir()
            return runs / str(number)
        except FileExistsError:
            number += 1


def newest_run(runs: Path, checkpoints: str) -> Path:
    """The folder that --resume takes without --output: the newest that is not an evaluation."""
    for number in sorted(_numbers(runs), reverse=True):
        folder = runs / str(number)
        if any(folder.glob(checkpoints)):
            return folder
        if not (folder / "result.json").exists():
            raise FileNotFoundError(
                f"the newest run, {folder}, saved nothing; start it again without --resume, "
                "or name another with --output"
            )
    return runs


def _numbers(runs: Path) -> list[int]:
    return [int(path.name) for path in runs.glob("[1-9]*") if path.name.isdecimal()]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is complete and on the disk."""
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


def with_checksum(content: bytes) -> bytes:
    """Fill in the BLANK_CHECKSUM that `content` holds, so that any later change can be noticed."""
    before, _, after = content.rpartition(BLANK_CHECKSUM.encode())
    return before + f"sha256:{hashlib.sha256(content).hexdigest()}".encode() + after


def matches_checksum(content: bytes) -> bool:
    """Whether `content` is just as `with_checksum` returned it."""
    return any(
        with_checksum(content.replace(checksum, BLANK_CHECKSUM.encode())) == content
        for checksum in CHECKSUM.findall(content)
    )


def on_cpu(value: Any) -> Any:
    """`value` with its tensors on the CPU, so that a GPU's checkpoint opens on any machine."""
    if isinstance(value, dict):
        moved = copy.copy(value)  # which keeps a state dict's versions of its layers
        moved.update({key: on_cpu(each) for key, each in value.items()})
        return moved
    if type(value) in (list, tuple):
        return type(value)(map(on_cpu, value))
    return value.cpu() if hasattr(value, "cpu") else value


def checked_load(path: Path) -> dict[str, Any]:
    """The dict that torch.save wrote, if the file is intact. No code in the file is run."""
    import torch

    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint file at {path}")
    with path.open("rb") as file:
        try:
            if file.read(2) == b"PK":  # files from before PyTorch 1.6 are not zip archives
                _check_archive(zipfile.ZipFile(file))
            file.seek(0)
            return dict(torch.load(file, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged file can raise nearly anything
            if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
                raise
            raise DamagedFile(f"{path} is cut short, damaged or not a checkpoint") from error


def _check_archive(archive: zipfile.ZipFile) -> None:
    """torch.load ignores the checksums, and reads a member marked as a folder as stray memory."""
    if archive.testzip() or any(member.external_attr & 0x10 for member in archive.infolist()):
        raise zipfile.BadZipFile
