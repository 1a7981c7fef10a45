"""Check each image, and link, copy or shrink it into a numbered file, on all cores."""

from __future__ import annotations

import hashlib
import os
import shutil
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from .names import split_suffix
from .samples import Sample, Stored
from image_folder.decoding import load_crop

JPEG_QUALITY = 90
LOSSLESS_SUFFIXES = {".png", ".bmp", ".gif", ".tif", ".tiff"}


def store_all(
    samples: Iterable[Sample], folder: Path, size: int | None
) -> Generator[Stored, None, None]:
    """In order. Only a few samples are in memory at once.

    Threads suffice, since Pillow and hashlib release the GIL, and they leave no stray process.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = cores or 1
    pending: deque[Future[Stored]] = deque()
    # The decoder saves and restores the warning filters. Across threads, that is only safe if
    # they already are what it sets.
    with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
        warnings.simplefilter("ignore")
        try:
            for number, sample in enumerate(samples):
                pending.append(pool.submit(store, sample, folder, number, size))
                if len(pending) > 4 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def store(sample: Sample, folder: Path, number: int, size: int | None) -> Stored:
    """Write `folder/number`, unless the image is unreadable."""
    stored = Stored(sample.origin, sample.name, sample.label, sample.split, number)
    target = folder / str(number)
    if isinstance(sample.content, bytes):
        original = target
        with target.open("xb") as file:
            file.write(sample.content)
    else:
        original = sample.content
    try:
        shrunk = _check_and_shrink(original, size)
    except ValueError as error:
        stored.problem = str(error).removeprefix(f"cannot read {original}: ")
        target.unlink(missing_ok=True)
        return stored

    stored.digest = _digest(original)
    stored.suffix = split_suffix(sample.name)[1] or _suffix_by_content(original)
    if shrunk:
        target.unlink(missing_ok=True)
        stored.suffix = _save(shrunk, target, stored.suffix)
        stored.how = "shrunk"
    elif original != target:
        stored.how = _link_or_copy(original, target)
    return stored


def _check_and_shrink(path: Path, size: int | None) -> Image.Image | None:
    """Decode to the end, as only that finds a truncated file. None if the image is to be kept."""
    full = [0, 0]  # the upright width and height

    def whole(width: int, height: int) -> tuple[int, int, int, int]:
        full[:] = width, height
        return 0, 0, width, height

    image = load_crop(path, whole, size or 1)  # a JPEG comes at the smallest sufficient scale
    if size is None or min(full) <= size:
        return None
    width, height = (round(side * size / min(full)) for side in full)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _save(image: Image.Image, target: Path, suffix: str) -> str:
    """As PNG if the original was lossless, and otherwise as JPEG. Gives the suffix to use."""
    image.info.clear()  # a colour profile may be for another mode than RGB
    with target.open("xb") as file:  # "x" can never write through a link
        if suffix.lower() in LOSSLESS_SUFFIXES:
            image.save(file, "PNG")
            return suffix if suffix.lower() == ".png" else ".png"
        image.save(file, "JPEG", quality=JPEG_QUALITY)
        return suffix if suffix.lower() in (".jpg", ".jpeg") else ".jpg"


def _link_or_copy(original: Path, target: Path) -> str:
    """A hard link cannot cross disks, and some disks have none."""
    try:
        os.link(original.resolve() if original.is_symlink() else original, target)
    except OSError:
        with original.open("rb") as source, target.open("xb") as copy:
            shutil.copyfileobj(source, copy)
        return "copied"
    return "hard-linked"


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.digest()


def _suffix_by_content(path: Path) -> str:
    with Image.open(path) as file:
        return ".jpg" if file.format in ("JPEG", "MPO") else f".{file.format}".lower()
