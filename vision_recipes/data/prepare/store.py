"""Check each image, and copy, link or convert it into a numbered file, on all cores."""

import errno
import hashlib
import os
import re
import shutil
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from vision_recipes import images
from vision_recipes.images import UnreadableImage, heic_hint, load_small, open_image

from .dataset import Row
from .flags import Options
from .messages import stop
from .names import split_suffix
from .parquet import parquet_contents
from .sidecars import tar_contents

LOSSLESS_SUFFIXES = {".png", ".bmp", ".gif", ".tif", ".tiff"}
EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)  # the machine's fault, not the image's
FICLONE = 0x40049409  # Linux's request for a reflink: a copy that shares blocks until it is changed


def store_all(rows: Sequence[Row], root: Path, folder: Path, options: Options) -> None:
    """Store each image in `folder` under a serial number, with only a few in memory at once.

    Threads are enough to use all cores, because Pillow releases the GIL.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pending: deque[Future[None]] = deque()
    # The decoder changes the warning filters and restores them, which is not thread-safe. Setting
    # the same filters here first makes that harmless.
    with warnings.catch_warnings(), ThreadPoolExecutor(cores) as pool:
        warnings.simplefilter("ignore")
        counted = tqdm(rows, unit=" images", delay=1, mininterval=1)
        for number, (row, content) in enumerate(zip(counted, _contents(rows, root, options))):
            pending.append(pool.submit(store, row, content, folder / str(number), options))
            if len(pending) > 4 * (cores or 1):
                pending.popleft().result()
        for future in pending:
            future.result()


def check_levels(rows: Sequence[Row], options: Options) -> None:
    """Stop if the stored 16-bit images do not fit --bit-depth, or need it."""
    levels = [row.brightest for row in rows if row.brightest is not None]
    bits = min(bits for bits in (8, 10, 12, 14, 16, 32) if max(levels, default=0) < 2**bits)
    if bits > (options.bit_depth or 32):
        stop(f"SRC has pixel values up to {max(levels):,}", f"Pass --bit-depth {bits}")
    if not options.bit_depth and len(levels) > 2 and bits < 16:
        cause = f"the 16-bit images use only {bits} bits, so they would be read too dark"
        stop(cause, f"Pass --bit-depth {bits}, or --bit-depth 16 if they really are that dark")


def _contents(rows: Sequence[Row], root: Path, options: Options) -> Iterator[Path | bytes]:
    """Yield each row's image: a path if it is on disk, or its bytes if it is in a shard."""
    for shard, members in groupby(rows, key=lambda row: row.shard):
        if not shard:
            yield from (root / row.name for row in members)
        elif shard.lower().endswith(".parquet"):
            yield from parquet_contents(root / shard, list(members), options)
        else:
            yield from tar_contents(root / shard, members)


def store(row: Row, content: Path | bytes, target: Path, options: Options) -> None:
    """Write the image to `target`, or mark its row as unreadable.

    Every image is decoded, because only that detects a truncated file. It keeps its bytes unless
    --size or --bit-depth changes it. A changed image is turned upright, and saved as PNG if it was
    lossless or is rescaled to 8 bits, and otherwise as JPEG.
    """
    original = target if isinstance(content, bytes) else content
    if isinstance(content, bytes):
        target.write_bytes(content)
    try:
        if not original.is_file():
            raise UnreadableImage("a broken link")
        if original.stat().st_size == 0:
            raise UnreadableImage("empty")
        with open_image(original) as file:
            kind, (short, long) = file.format.replace("MPO", "JPEG"), sorted(file.size)
            row.brightest = _brightest_level(file)
        bits = None if row.brightest is None else options.bit_depth
        image = _scaled(original, bits) if bits else load_small(original, options.size or 1)
    except UnreadableImage as error:
        if isinstance(error.__cause__, OSError) and error.__cause__.errno in EXHAUSTED:
            raise error.__cause__ from None
        cause = str(error).removeprefix(f"cannot read {original}: ")
        if cause == "not an image":  # a shard's image is stored without the suffix that shows HEIC
            cause += heic_hint([Path(row.name)])
        row.left_out = f"unreadable: {cause}"
        return

    row.digest, row.file = hashlib.sha256(original.read_bytes()).hexdigest()[:32], target.name
    row.suffix = split_suffix(row.name)[1] or f".{kind.replace('JPEG', 'JPG')}".lower()
    size = min(options.size or short, short)
    if size < short:
        sides = (size, round(long * size / short))
        image = image.resize(
            sides if image.width < image.height else sides[::-1], Image.Resampling.BICUBIC
        )
    if size < short or bits:
        is_lossless = bits or row.suffix.lower() in LOSSLESS_SUFFIXES
        suffixes = (".png",) if is_lossless else (".jpg", ".jpeg")
        row.suffix = row.suffix if row.suffix.lower() in suffixes else suffixes[0]
        image.info.clear()  # a colour profile may be for another mode than RGB
        image.save(target, "PNG" if is_lossless else "JPEG", quality=90)
        row.how = "shrunk" if size < short else "scaled"
    elif original != target:
        row.how = _copy(original, target, options.link)


def _brightest_level(file: Image.Image) -> int | None:
    """The largest value in a 16-bit file, or None for any other file."""
    if file.width * file.height > images.MAX_PIXELS:
        return None
    if file.mode[0] == "I":
        return int(np.asarray(file).max())
    if file.format in ("PNG", "TIFF") and ";16" in str(getattr(file, "tile", "")):
        return int(np.asarray(file.convert("RGB")).max()) << 8  # Pillow keeps the upper byte
    return None


def _scaled(path: Path, bits: int) -> Image.Image:
    """Convert to an upright 8-bit image, in which the value 2**bits - 1 becomes white.

    One scale is used for the whole data set, so a dark image stays darker than a bright one.
    """
    with open_image(path) as file:
        levels, exif = np.asarray(file).astype(np.int64), file.getexif()
    # Pillow reads only the upper byte of 16-bit colour. Decoding again with the byte order swapped
    # gives the lower byte.
    if levels.ndim == 3:
        with open_image(path) as file:
            file.tile = [tile._replace(args=_swapped(tile.args)) for tile in file.tile]
            levels = 256 * levels + np.asarray(file)
    if levels.min() < 0:
        raise UnreadableImage("it has levels below 0")
    image = Image.fromarray((levels * 255 / (2**bits - 1)).round().clip(0, 255).astype(np.uint8))
    image.info["exif"] = exif.tobytes()
    return images.to_rgb(image)


def _swapped(decoding: str | tuple[object, ...]) -> object:
    """A tile's raw mode, such as RGB;16B, in the other byte order. N is the machine's own."""
    if isinstance(decoding, tuple):
        return _swapped(str(decoding[0])), *decoding[1:]
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    return re.sub("(?<=;16)[BLN]", lambda order: other[order[0]], decoding)


def _copy(original: Path, target: Path, link: bool) -> str:
    """Hard-link if asked to, or else reflink, or else copy. Return which of these worked."""
    with suppress(OSError):  # a hard link cannot cross disks, and some disks have none
        if link:
            os.link(original.resolve(), target)
            return "hard-linked"
    with suppress(OSError), original.open("rb") as source, target.open("xb") as copy:
        if sys.platform == "linux":
            import fcntl

            fcntl.ioctl(copy, FICLONE, source.fileno())
            return "copied by reflink"
    shutil.copyfile(original, target)
    return "copied"
