"""From a file to the 8-bit RGB pixels that an image viewer would show."""

from __future__ import annotations

import errno
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000  # 320 MB once decoded. A JPEG may have four times as many, and is halved.
Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # Pillow refuses at twice this
PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # bytes; Pillow's 1 MB is less than some colour profiles

HEIC_HINT = "HEIC images need `pip install pillow-heif`"
# Pillow recognises these formats too, but cannot decode them by itself.
STUBS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
SUFFIXES = {
    suffix
    for suffix, kind in Image.registered_extensions().items()
    if kind == "MPO" or (kind in Image.OPEN and kind not in STUBS)
}
FORMATS = ["JPEG", *(kind for kind in Image.ID if kind not in {"JPEG", *STUBS})]  # tried in turn
# What turns an image upright, by its EXIF orientation. From 5 on, width and height swap.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_depths_warned_of: set[int] = set()


def load_picture(path: Path, short_side: int = 0) -> Image.Image:
    """Decode to 8-bit RGB, upright by its EXIF tag, and on white where it is transparent.

    A file that is no readable image raises a ValueError that names it. If `short_side` pixels are
    enough, a JPEG may come smaller than it is, and sooner.
    """
    with _opened(path) as file:
        return _decode(file, path, shrink=min(file.size) // short_side if short_side else 1)


def load_crop(
    path: Path, choose: Callable[[int, int], tuple[int, int, int, int]], size: int
) -> Image.Image:
    """The box that `choose(width, height)` picks from the upright image.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale, if that leaves the box `size` pixels each way.
    """
    with _opened(path) as file:
        if file.format not in ("JPEG", "MPO"):
            image = _decode(file, path)
            return image.crop(choose(*image.size))
        width, height = file.size[::-1] if _orientation(file) >= 5 else file.size
        left, top, right, bottom = choose(width, height)
        image = _decode(file, path, shrink=min(right - left, bottom - top) // size)
        x, y = image.width / width, image.height / height
        return image.crop((round(left * x), round(top * y), round(right * x), round(bottom * y)))


def printable(text: object) -> str:
    """Escape the bytes of a file name that are not UTF-8, which `print` would refuse."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, which leave the pixels whole
            with Image.open(path, formats=FORMATS) as file:
                yield file
    except Image.UnidentifiedImageError as error:
        with Path(path).open("rb") as stream:
            heic = stream.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1")
        cause = HEIC_HINT if heic and ".heic" not in SUFFIXES else "not an image"
        raise ValueError(printable(f"cannot read {path}: {cause}")) from error
    except MemoryError as error:  # the machine's fault, so never a reason to skip the image
        raise MemoryError(printable(f"out of memory while reading {path}")) from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise
        raise ValueError(printable(f"cannot read {path}: {error}")) from error


def _decode(file: Image.Image, path: Path, shrink: int = 1) -> Image.Image:
    pixels = file.width * file.height
    if pixels > MAX_PIXELS:
        shrink = max(shrink, 2)
    if shrink > 1:  # only JPEG acts on this, by the largest of 2, 4 and 8 that is within `shrink`
        scale = max(each for each in (2, 4, 8) if each <= shrink)
        file.draft(None, (file.width // scale, file.height // scale))
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels")
    deep_colour = file.format in ("PNG", "TIFF") and ";16" in str(getattr(file, "tile", ""))
    try:
        file.load()
    except OSError:
        # Decoders that run out of memory report a broken file. Ask for as much, to learn which.
        np.empty(8 * pixels, np.uint8)
        raise
    if file.mode[0] == "I":
        _warn_if_dark(path, int(np.asarray(file).max()))
    elif deep_colour:  # Pillow keeps the upper 8 bits
        _warn_if_dark(path, int(np.asarray(file.convert("RGB")).max()) << 8)
    image = _to_rgb(file)
    turn = TURNS.get(_orientation(file))
    if turn is not None:
        image = image.transpose(turn)
        image.info.clear()  # or whoever reads the tag next would turn it again
    return image


def _orientation(file: Image.Image) -> int:
    try:
        tag = file.getexif().get(0x0112)
        return int(tag) if tag is not None and tag in TURNS else 1
    except MemoryError:
        raise
    except Exception:  # a bad tag is never fatal
        return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # deep grey: white is 65,535 for integers and 1 for floats
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its grey levels are neither 16-bit nor from 0 to 1")
        image = Image.fromarray((255 * levels).round().astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _warn_if_dark(path: Path, brightest: int) -> None:
    """Cameras store 10 or 12 bits in a 16-bit file. Stretching each image would be a guess."""
    bits = next((bits for bits in (8, 10, 12, 14) if 0 < brightest < 2**bits), None)
    if bits and bits not in _depths_warned_of:
        _depths_warned_of.add(bits)
        print(
            f"warning: {printable(path)} is read as 16-bit but holds only {bits}-bit levels, so it "
            f"comes out dark. If {bits} bits is the real bit depth, multiply such images by "
            f"{2 ** (16 - bits)}, or save them as 8-bit.",
            file=sys.stderr,
        )
