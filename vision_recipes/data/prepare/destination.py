"""Build DEST out of sight, so that it appears whole or not at all."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from filelock import FileLock, Timeout


@contextmanager
def building(destination: Path, source: Path) -> Iterator[Path]:
    """Give a hidden folder to fill. Its content becomes DEST's if the block ends without error."""
    real = destination.resolve()
    if real.is_relative_to(source.resolve()):
        raise ValueError(f"{destination} is inside {source}, which must not change; name another")
    # An existing DEST may be a mount point, which nothing can be renamed onto or into.
    existed = real.is_dir()
    workshop = (real if existed else real.parent) / f".{real.name}.partial"
    _refuse_if_taken(destination, workshop)
    with _sigterm_as_exit(), _locked(workshop, destination):
        built = workshop / "data"
        shutil.rmtree(built, ignore_errors=True)  # what a killed run left
        built.mkdir()
        yield built
        _refuse_if_taken(destination, workshop)
        if existed:
            # train/ goes last: the examples would accept it alone.
            for path in sorted(built.iterdir(), key=lambda path: path.name == "train"):
                path.rename(real / path.name)
        else:
            built.rename(real)


def _refuse_if_taken(destination: Path, workshop: Path) -> None:
    if not destination.exists():
        return
    if destination.is_file() or any(path.name != workshop.name for path in destination.iterdir()):
        raise FileExistsError(f"{destination} is not empty; name a new folder")


@contextmanager
def _locked(workshop: Path, destination: Path) -> Iterator[None]:
    """Create the folder and hold its lock; afterwards, remove it with all that it holds."""
    lock = FileLock(workshop / "lock")
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(f"another job is writing {destination}") from None
    except OSError as error:
        raise OSError(f"cannot write to {destination}: {error.strerror}") from error
    try:
        yield
    finally:
        shutil.rmtree(workshop / "data", ignore_errors=True)
        lock.release()
        shutil.rmtree(workshop, ignore_errors=True)


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """By default SIGTERM ends Python at once, with no cleaning up."""

    def leave(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
