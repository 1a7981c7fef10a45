"""Build DEST in a hidden folder, and choose file names that are valid on any file system."""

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
    """Yield a hidden folder to fill, which becomes DEST if the block ends without an error.

    So an incomplete DEST never appears. A lock keeps out a second job, and whatever a killed job
    left in the hidden .partial folder is deleted by the next one.
    """
    real = destination.resolve()
    if real.is_relative_to(source.resolve()):
        raise ValueError(
            f"{destination} is inside {source}, which must not change; choose a DEST outside it"
        )
    # An existing DEST may be a mount point, and a rename cannot cross file systems. In that case
    # the hidden folder must be inside DEST.
    existed = real.is_dir()
    staging = (real if existed else real.parent) / f".{real.name}.partial"
    _refuse_if_taken(destination, staging)
    lock, built = FileLock(staging / "lock"), staging / "data"
    try:
        staging.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
        shutil.rmtree(built, ignore_errors=True)  # what a killed run left
        built.mkdir()
        yield built
        _refuse_if_taken(destination, staging)
        if existed:
            # Move train/ last. The examples accept a folder that has only train/, so an interrupted
            # move would otherwise look like a complete data set.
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
            shutil.rmtree(staging, ignore_errors=True)


def _refuse_if_taken(destination: Path, staging: Path) -> None:
    if destination.is_file() or any(path.name != staging.name for path in destination.glob("*")):
        raise FileExistsError(f"{destination} is not empty; name a new folder")


def sort_into(folder: Path, data: Dataset, numbered: Path) -> dict[str, str]:
    """Move each stored image to its split and class. Return the folder name of each label."""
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
    """Turn any text into a valid file name that the examples do not skip as hidden or junk."""
    name = FORBIDDEN.sub("_", text)
    name = name.encode()[:MAX_BYTES].decode(errors="ignore").strip()
    if not name or name.startswith(".") or WINDOWS_DEVICE.fullmatch(name):
        name = "_" + name
    if name.endswith(".") or is_junk(name):  # Windows drops a final dot
        name += "_"
    return name


def unique_name(text: str, suffix: str, uses: Counter[str]) -> str:
    """Return a safe name that is not in `uses`, and add it there.

    Case is ignored, as on some file systems. A name that is taken gets a number: "7 (2).jpg".
    """
    stem = safe_name(text)
    name = wanted = stem + suffix
    while uses[fold(name)]:
        uses[fold(wanted)] += 1
        name = f"{stem} ({uses[fold(wanted)]}){suffix}"
    uses[fold(name)] = 1
    return name


def class_folders(labels: Iterable[str]) -> dict[str, str]:
    """A folder name for each label. Labels that need no change keep their own names."""
    uses: Counter[str] = Counter()
    ordered = sorted(set(labels), key=lambda label: (safe_name(label) != label, label))
    return {label: unique_name(label, "", uses) for label in ordered}
