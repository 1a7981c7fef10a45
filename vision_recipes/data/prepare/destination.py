"""Build DEST out of sight, so that it appears whole, with names that are safe on any disk."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vision_recipes.images import fold, is_junk

from .dataset import Dataset
from .names import split_suffix

MAX_BYTES = 200  # file systems allow 255, and a number and a suffix may follow
# Separators, what Windows forbids, control characters, and bytes that were not UTF-8.
FORBIDDEN = re.compile(r'[/\\<>:"|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)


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
    lock, built = FileLock(workshop / "lock"), workshop / "data"
    try:
        workshop.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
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
    except Timeout:
        raise BlockingIOError(f"another job is writing {destination}") from None
    except OSError as error:
        if error.errno and source not in Path(error.filename or "").parents:
            raise OSError(f"cannot write to {destination}: {error.strerror}") from error
        raise
    finally:
        if lock.is_locked:
            shutil.rmtree(built, ignore_errors=True)
            lock.release()
            shutil.rmtree(workshop, ignore_errors=True)


def _refuse_if_taken(destination: Path, workshop: Path) -> None:
    if destination.is_file() or any(path.name != workshop.name for path in destination.glob("*")):
        raise FileExistsError(f"{destination} is not empty; name a new folder")


def sort_into(folder: Path, data: Dataset, numbered: Path) -> dict[str, str]:
    """Move each stored image to its split and class. Gives each label's folder."""
    classes = class_folders(row.label for row in data.kept())
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for row in data.kept():
        place = f"{row.split}/{classes[row.label]}"
        if place not in uses:
            (folder / place).mkdir(parents=True)
        name = unique_name(split_suffix(row.base_name)[0], row.suffix, uses[place])
        (numbered / row.file).rename(folder / place / name)
        row.file = f"{place}/{name}"
    return classes


def safe_name(text: str) -> str:
    """One part of a path, which the examples' reader does not take for junk."""
    name = FORBIDDEN.sub("_", text)
    name = name.encode()[:MAX_BYTES].decode(errors="ignore").strip()
    if not name or name.startswith(".") or WINDOWS_DEVICE.fullmatch(name):
        name = "_" + name
    if name.endswith(".") or is_junk(name):  # Windows drops a final dot
        name += "_"
    return name


def unique_name(text: str, suffix: str, uses: Counter[str]) -> str:
    """A safe name unlike those in `uses`, even to a disk that ignores case. It is added there."""
    stem = safe_name(text)
    name = wanted = stem + suffix
    while uses[fold(name)]:
        uses[fold(wanted)] += 1
        name = f"{stem} ({uses[fold(wanted)]}){suffix}"
    uses[fold(name)] = 1
    return name


def class_folders(labels: Iterable[str]) -> dict[str, str]:
    """A folder name for each label. Labels that need no change get the first pick."""
    uses: Counter[str] = Counter()
    ordered = sorted(set(labels), key=lambda label: (safe_name(label) != label, label))
    return {label: unique_name(label, "", uses) for label in ordered}
