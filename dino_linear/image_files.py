"""List and decode a folder of images sorted by class, without torch.

For a tidy folder the images, their order and their labels are torchvision's ImageFolder's.
The file reads downwards: decoding, preprocessing, listing, and the splits (`read_folder`).
docs/image-folders.md says what is accepted, held out and refused.
"""

from __future__ import annotations

import csv
import errno
import hashlib
import json
import math
import os
import re
import unicodedata
import warnings
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image, PngImagePlugin

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000  # 320 MB once decoded. A JPEG may have four times as many, and is halved.
MAX_ASPECT = 20  # a longer strip is never resized whole: 20,000 x 1 pixels would become 5 GB
MAX_DEPTH = 100  # folders within folders
MAX_COMPARED = 200_000  # with more training images, validation is not searched for their copies
SAMPLE_SIZE = 32  # the images that stand for a whole set
Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # Pillow refuses at twice this
PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # bytes; Pillow's 1 MB is less than some colour profiles

STUBS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow knows but cannot decode these
SUFFIXES = {
    suffix
    for suffix, kind in Image.registered_extensions().items()
    if kind == "MPO" or (kind in Image.OPEN and kind not in STUBS)
}
FORMATS = ["JPEG", *(kind for kind in Image.ID if kind not in {"JPEG", *STUBS})]  # tried in turn
ANNOTATIONS = {".txt", ".xml", ".json", ".csv"}  # never images, and too many to look into
JUNK = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier|.*\.\w+~",
    re.IGNORECASE,
)
TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "dev")  # the first that exists is used
TEST_NAMES = ("test", "testing")
SPLIT_NAMES = {"train": TRAIN_NAMES, "val": VAL_NAMES, "test": TEST_NAMES}
VAL_FRACTION = 0.2
LABEL_FILES = ("val_annotations.txt", "LOC_val_solution.csv")  # Tiny ImageNet's and Kaggle's

SKIP_HINT = "mend or remove it, or pass --skip-bad-images"
HEIC_HINT = "HEIC images need `pip install pillow-heif`"
PREPARE_HINT = "`vision-recipes prepare` converts other layouts (CSV labels, parquet, tar shards)."


class DataError(ValueError):
    """A mistake in the user's data, which gets a short message and no traceback."""

    is_usage_error = True

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UnreadableImage(DataError):
    """A file that is not an image that Pillow can decode."""

    name: str | None = None  # its path in the training folder, if that is where it is
    removed = False  # the run recorded it as unreadable, and the user has since removed it


# Decoding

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


def load_image(path: Path, short_side: int = 0) -> Image.Image:
    """Decode to 8-bit RGB, upright by its EXIF tag, and on white where it is transparent.

    If `short_side` pixels are enough, a JPEG may come smaller than it is, and sooner.
    """
    with open_image(path) as file:
        return _decode(file, shrink=min(file.size) // short_side if short_side else 1)


def load_crop(
    path: Path, choose: Callable[[int, int], tuple[int, int, int, int]], size: int
) -> Image.Image:
    """The box that `choose(width, height)` picks from the upright image.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale, if that leaves the box `size` pixels each way.
    """
    with open_image(path) as file:
        if file.format not in ("JPEG", "MPO"):
            image = _decode(file)
            return image.crop(choose(*image.size))
        width, height = file.size[::-1] if _orientation(file) >= 5 else file.size
        left, top, right, bottom = choose(width, height)
        image = _decode(file, shrink=min(right - left, bottom - top) // size)
        x, y = image.width / width, image.height / height
        return image.crop((round(left * x), round(top * y), round(right * x), round(bottom * y)))


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """As Image.open, but whatever a damaged file raises becomes an UnreadableImage."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, which leave the pixels whole
            with Image.open(path, formats=FORMATS) as file:
                yield file
    except Image.UnidentifiedImageError as error:
        with Path(path).open("rb") as stream:
            start = stream.read(12)
        cause = "not an image" if start else "empty"
        if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and ".heic" not in SUFFIXES:
            cause = HEIC_HINT
        raise UnreadableImage(f"cannot read {path}: {cause}") from error
    except MemoryError as error:  # the machine's fault, so never a reason to skip the image
        raise MemoryError(printable(f"out of memory while reading {path}")) from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE):
            raise
        raise UnreadableImage(f"cannot read {path}: {error}") from error


def is_readable(path: Path) -> bool:
    with suppress(UnreadableImage):
        load_image(path, short_side=1)
        return True
    return False


def _decode(file: Image.Image, shrink: int = 1) -> Image.Image:
    pixels = file.width * file.height
    if pixels > MAX_PIXELS:
        shrink = max(shrink, 2)
    if shrink > 1:  # only JPEG acts on this, by the largest of 2, 4 and 8 that is within `shrink`
        scale = max(each for each in (2, 4, 8) if each <= shrink)
        file.draft(None, (file.width // scale, file.height // scale))
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels")
    try:
        file.load()
    except OSError:
        # Decoders that run out of memory report a broken file. Ask for as much, to learn which.
        np.empty(8 * pixels, np.uint8)
        raise
    return to_rgb(file)


def _orientation(file: Image.Image) -> int:
    try:
        tag = file.getexif().get(0x0112)
        return int(tag) if tag is not None and tag in TURNS else 1
    except MemoryError:
        raise
    except Exception:  # a bad tag is never fatal
        return 1


def to_rgb(image: Image.Image) -> Image.Image:
    """What `load_image` makes of an image that is already open."""
    image.load()  # which may itself turn it upright
    turn = TURNS.get(_orientation(image))
    if image.mode[0] in "IF":  # deep grey: white is 65,535 for integers and 1 for floats
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its grey levels are neither 16-bit nor from 0 to 1")
        image = Image.fromarray((255 * levels).round().astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info.clear()  # or whoever reads the tag next would turn it again
    return image


def brightest_level(path: Path) -> int | None:
    """The largest value in a 16-bit file, or None for any other file."""
    with suppress(UnreadableImage), open_image(path) as file:
        if file.width * file.height > MAX_PIXELS:
            return None
        if file.mode[0] == "I":
            return int(np.asarray(file).max())
        if file.format in ("PNG", "TIFF") and ";16" in str(getattr(file, "tile", "")):
            return int(np.asarray(file.convert("RGB")).max()) << 8  # Pillow keeps the upper byte
    return None


def check_bit_depth(images: ImageList) -> None:
    """Refuse a set of 16-bit files that hold 12 bits, say, as they would all decode near black."""
    paths = [images.path(index) for index in spread(len(images))]
    levels = [level for level in map(brightest_level, paths) if level is not None]
    if not levels or len(levels) < min(3, len(paths)):  # one dark image says nothing of the set
        return
    for bits in (8, 10, 12, 14):
        if 0 < max(levels) < 2**bits:
            raise DataError(
                f"the 16-bit images in {images.root} hold only {bits}-bit levels, so they would be "
                f"read too dark.\nScale them: vision-recipes prepare SRC DEST --bit-depth {bits}"
            )


# Preprocessing


class Preprocessing(NamedTuple):
    """How a model's images are prepared. It travels with the weights."""

    image_size: int
    resize: int | None  # the short side before the centre crop; None squashes the whole image
    interpolation: str = "bilinear"
    mean: Sequence[float] = (0.485, 0.456, 0.406)  # of red, green and blue, from 0 to 1
    std: Sequence[float] = (0.229, 0.224, 0.225)

    @classmethod
    def default(cls, image_size: int, interpolation: str = "bilinear") -> Preprocessing:
        """ImageNet's convention: the crop is 7/8 of the short side, as 224 is of 256."""
        return cls(image_size, round(image_size * 8 / 7), interpolation)

    @classmethod
    def from_timm(cls, config: Mapping[str, Any], exact: bool = True) -> Preprocessing:
        """timm's validation transform for this `pretrained_cfg`, or if not `exact` the nearest."""
        height, size = config.get("input_size", (224, 224))[-2:]
        resize = math.floor(size / (config.get("crop_pct") or 0.875))
        mode = config.get("crop_mode") or "center"
        same_crop = mode == "center" or (mode == "squash" and resize == size)
        if exact and not (same_crop and height == size):
            raise DataError(
                f"these weights expect timm's {mode!r} crop of {height} x {size} pixels, which is "
                "not reproduced here; choose a square view yourself, with --image-size and --resize"
            )
        colours = {key: tuple(config[key]) for key in ("mean", "std") if key in config}
        interpolation = config.get("interpolation", "bicubic")
        return cls(size, resize if mode == "center" else None, interpolation, **colours)

    def with_size(self, image_size: int) -> Preprocessing:
        """The same view of the image, at another resolution."""
        if self.resize is None:
            resize = None
        elif self.resize == self.default(self.image_size).resize:  # 7/8 exactly, not as rounded
            resize = self.default(image_size).resize
        else:
            resize = round(image_size * self.resize / self.image_size)
        return self._replace(image_size=image_size, resize=resize)

    def crop(self, image: Image.Image) -> Image.Image:
        """Resize the short side and take the centre, with the pixels of torchvision and timm."""
        size = self.image_size
        method = Image.Resampling[self.interpolation.replace("-exact", "").upper()]
        if self.resize is None:
            return image.resize((size, size), method)
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        if max(image.size) > MAX_ASPECT * min(image.size):  # compute only what the crop will keep
            x, y = image.width / width, image.height / height
            left, top = (max(_margin(side, size), 0) for side in (width, height))
            width, height = min(width, size), min(height, size)
            right = min((left + width) * x, image.width)
            bottom = min((top + height) * y, image.height)
            image = image.resize((width, height), method, box=(left * x, top * y, right, bottom))
        else:
            image = image.resize((width, height), method)
        left, top = _margin(width, size), _margin(height, size)
        return image.crop((left, top, left + size, top + size))

    def __str__(self) -> str:
        if self.resize is None:
            view = f"whole image resized to {self.image_size} x {self.image_size}"
        else:
            view = f"resize to {self.resize}, centre crop {self.image_size}"
        mean = " ".join(f"{value:.4g}" for value in self.mean)
        std = " ".join(f"{value:.4g}" for value in self.std)
        return f"{view}, {self.interpolation}, mean {mean}, std {std}"


def _margin(side: int, size: int) -> int:
    """Where a centre crop starts, rounded as by torchvision. Below 0 it pads with black."""
    return round((side - size) / 2) if side >= size else -((size - side) // 2)


def median_aspect(root: Path) -> float:
    """The long side over the short, for a sample of the images below `root`."""
    root = root.expanduser()
    names = list(Walker(skip_bad=True).walk(root)) if root.is_dir() else []
    aspects = []
    for index in spread(len(names)):
        with suppress(UnreadableImage), open_image(root / names[index]) as file:
            aspects.append(max(file.size) / min(file.size))
    return float(np.median(aspects)) if aspects else 1.0


# Listing


class ImageList:
    """The paths and labels of one split, from (path below `root`, label) pairs.

    They are kept in flat arrays: a million strings would be copied into each loader worker.
    """

    def __init__(self, root: Path, samples: Iterable[tuple[str, int]]) -> None:
        self.root = root
        names, ends, labels = bytearray(), array("q", [0]), array("q")
        for name, label in samples:
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
        self._names, self._ends, self.labels = map(np.asarray, (names, ends, labels))
        self.skipped: list[str] = []  # why the listing left each bad image out
        self.copies = 0  # validation images left out because training has the same bytes
        self.unreadable: dict[str, str] | None = None  # the run's records, in a training folder
        self.reading: dict[str, Any] = {}  # how a training folder was read, for the checkpoint

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The image's path below `root`."""
        start, end = self._ends[index : index + 2]
        return os.fsdecode(self._names[start:end].tobytes())

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def samples(self) -> Iterator[tuple[str, int]]:
        return ((self.name(index), int(label)) for index, label in enumerate(self.labels))

    def digest(self, content: bool = True) -> str:
        """Changes with any name, label or place in the order, but not with `root`."""
        digest = hashlib.sha256()
        for part in (self._ends, self.labels, self._names):
            digest.update(part.data)
        for index in self.namesakes if content else []:
            digest.update(hashlib.sha256(self.path(index).read_bytes()).digest())
        return digest.hexdigest()

    @cached_property
    def namesakes(self) -> list[int]:
        """An image of each class whose files are named as another's are: 1.jpg, 2.jpg...

        Only their bytes would show that two such classes have swapped folders.
        """
        labels, firsts = np.unique(self.labels, return_index=True)
        first_names = [Path(self.name(index)).name for index in firsts]
        uses = Counter(first_names)
        chosen = []
        for label in (label for label, name in zip(labels, first_names) if uses[name] > 1):
            for index in np.flatnonzero(self.labels == label).tolist():
                recorded = self.name(index) in (self.unreadable or {})
                if not recorded and is_readable(self.path(index)):
                    chosen.append(index)
                    break
        return chosen


class Walker:
    """Finds the image files below folders, and notes every file and folder that it leaves out."""

    def __init__(self, skip_bad: bool, junk: re.Pattern[str] = JUNK) -> None:
        self.skip_bad, self.junk = skip_bad, junk
        self.notes: list[str] = []
        self.skipped: dict[str, str] = {}  # the problem of each empty file, by its name
        self.others: Counter[str] = Counter()  # the files that are not images, by kind
        self.apart: list[Path] = []  # links may not lead into these folders
        self.keeps_empty: Callable[[str], bool] = lambda name: False

    def walk(self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
        """The images at any depth, as relative paths: a folder's own, then its subfolders'."""
        if len(above) > MAX_DEPTH:
            raise DataError(f"{above[1]} has folders nested over the limit of {MAX_DEPTH} deep")
        above = (*above, folder.resolve())
        files, folders = self._entries(folder, above)
        yield from (prefix + file.name for file in files if self._is_image(file, prefix))
        for inner in folders:
            yield from self.walk(Path(inner), f"{prefix}{inner.name}/", above)

    def class_folders(self, folder: Path) -> Iterator[tuple[str, list[str]]]:
        """Each subfolder's name with its images, one at a time to spare memory."""
        above = (folder.resolve(),)
        files, folders = self._entries(folder, above)
        self.others.update("outside any class folder" for file in files if self._is_image(file, ""))
        for inner in folders:
            yield inner.name, list(self.walk(Path(inner), f"{inner.name}/", above))

    def note_others(self, folder: Path) -> None:
        """Sum up the files that were not images, since the last such note."""
        if self.others:
            counts = some([f"{count} {kind}" for kind, count in self.others.most_common()])
            hint = f"; {HEIC_HINT}" if self.others.keys() & {".heic", ".heif", ".hif"} else ""
            self.notes.append(f"note: other files in {folder}, left out: {counts}{hint}")
        self.others.clear()

    def print_notes(self) -> None:
        for note in dict.fromkeys(self.notes):
            print(printable(note))
        self.notes.clear()

    def _entries(self, folder: Path, above: Sequence[Path]) -> tuple[list[Any], list[Any]]:
        """The files and the folders to go on with, sorted by name."""
        files, folders = [], []
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
            if self.junk.fullmatch(entry.name):
                hidden = entry.name.startswith(".") and entry.name != ".ipynb_checkpoints"
                if hidden and is_folder and holds_images(Path(entry)):
                    self.notes.append(f"note: left out the images in hidden folder {entry.path}")
            elif entry.is_symlink() and self._leads_astray(Path(entry), above):
                self.others[f"link that loops or could mix the splits ({entry.path})"] += 1
            elif is_folder:
                folders.append(entry)
            else:
                files.append(entry)
        return files, folders

    def _leads_astray(self, link: Path, above: Sequence[Path]) -> bool:
        """Whether a link leads back up the tree, or to what another split lists."""
        end = Path(os.path.realpath(link))
        if any(end == folder or end in folder.parents for folder in (*above, *self.apart)):
            return True
        # The other split's file may itself be a link, into a hidden store that both draw on.
        first_hop = Path(os.path.normpath(above[-1] / os.readlink(link)))
        return any(
            folder in path.parents and not any(map(is_junk, path.relative_to(folder).parts))
            for folder in self.apart
            for path in (first_hop, end)
        )

    def _is_image(self, file: os.DirEntry[str], prefix: str) -> bool:
        suffix = os.path.splitext(file.name)[1].lower()  # noqa: PTH122 (pathlib is slow here)
        if file.is_symlink() and not Path(os.path.realpath(file)).exists():
            return self._empty(prefix + file.name, f"cannot read {file.path}: a broken link")
        if suffix in SUFFIXES:
            if file.stat().st_size == 0:
                return self._empty(prefix + file.name, f"cannot read {file.path}: empty")
            return True
        if suffix not in ANNOTATIONS and file.is_file():
            with suppress(UnreadableImage), open_image(Path(file)):
                return True
        self.others[suffix or "without a suffix"] += 1
        return False

    def _empty(self, name: str, problem: str) -> bool:
        """Whether to list a file with nothing in it. If so, the loader will report it."""
        if self.keeps_empty(name):
            return True
        if not self.skip_bad:
            raise UnreadableImage(f"{problem}; {SKIP_HINT}")
        self.notes.append(f"skipped: {problem}")
        self.skipped[name] = printable(problem)
        return False


def list_images(folder: Path) -> list[str]:
    """The images at any depth below `folder`, as relative paths. Empty files are listed too."""
    walker = Walker(skip_bad=False)
    walker.keeps_empty = lambda name: True
    names = list(walker.walk(folder))
    walker.note_others(folder)
    walker.print_notes()
    return names


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by a system or an editor."""
    return bool(JUNK.fullmatch(name))


def subfolders(folder: Path) -> list[str]:
    return sorted(name for name in next(os.walk(folder), ("", [], []))[1] if not is_junk(name))


def holds_images(folder: Path) -> bool:
    names = (name for _, _, files in os.walk(folder) for name in files if not is_junk(name))
    return any(Path(name).suffix.lower() in SUFFIXES for name in names)


def record_unreadable(run_folder: Path, name: str, problem: str) -> None:
    """Record a training image, so that it keeps its place in the order if the user removes it.

    Each image has a file of its own, so that any rank can write.
    """
    key = hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    path = run_folder / "unreadable" / f"{key}.json"
    partial = path.with_suffix(f".{os.getpid()}.partial")
    entry = {"format_version": 1, "name": name, "problem": problem}
    with suppress(OSError):  # a full disk must not hide the problem that is being reported
        path.parent.mkdir(exist_ok=True)
        partial.write_text(json.dumps(entry) + "\n")
        partial.replace(path)


def read_unreadable(run_folder: Path | None) -> dict[str, str]:
    """The problem of each recorded image, by its path in the training folder."""
    problems = {}
    for path in sorted(run_folder.glob("unreadable/*.json")) if run_folder else []:
        try:
            entry = json.loads(path.read_text())
            if entry["format_version"] != 1:
                raise ValueError("its format version is not 1")
            problems[str(entry["name"])] = str(entry["problem"])
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is damaged or from a newer release: {error}") from error
    return problems


# Splits


class Options(Protocol):
    """What `read_folder` needs of an example's Config."""

    @property
    def val_fraction(self) -> float: ...
    @property
    def skip_bad_images(self) -> bool: ...
    @property
    def evaluate(self) -> Path | None: ...
    @property
    def split(self) -> str: ...
    @property
    def score_copies(self) -> bool: ...
    @property
    def output(self) -> Path | None: ...
    @property
    def trained_on(self) -> Mapping[str, Any] | None: ...  # the checkpoint's `describe_data`


class Folder(NamedTuple):
    train: ImageList | None  # None under --evaluate
    val: ImageList
    classes: list[str]  # in the order of their labels


def read_folder(root: Path, args: Options, validate: bool = True) -> Folder:
    """The images of a data folder to train on and, if `validate`, those to score."""
    root = root.expanduser()
    if not root.is_dir():
        hint = f"; {PREPARE_HINT}" if root.exists() else ""
        raise DataError(f"there is no data folder at {root}{hint}")
    if args.trained_on is None:
        refuse_ambiguous(root)
    reader = _Reader(root, args)
    if args.trained_on and not args.evaluate and not reader.lists_saved_images():
        older = _Reader(root, args, first_rules=True)
        reader = older if older.lists_saved_images() else reader
    try:
        return reader.for_evaluation() if args.evaluate else reader.for_training(validate)
    finally:
        reader.walker.print_notes()


def read_split(folder: Path, classes: Sequence[str], args: Options) -> ImageList:
    """Every image of one folder beside the training folder, labelled by the training `classes`."""
    reader = _Reader(folder.parent, args)
    try:
        return reader._to_score(reader._split(folder, classes), classes, train=None)
    finally:
        reader.walker.print_notes()


class _Reader:
    """One reading of a data folder.

    A run that began under version 0.1 may need its `first_rules` to find the same images again:
    dev/ is not a split, any name that ends in a tilde is junk, and no empty file is listed.
    """

    def __init__(self, root: Path, args: Options, first_rules: bool = False) -> None:
        self.root, self.args, self.first_rules = root, args, first_rules
        self.saved = args.trained_on or {}
        junk = re.compile(f"{JUNK.pattern}|.*~", re.IGNORECASE) if first_rules else JUNK
        self.walker = Walker(args.skip_bad_images, junk)
        self.note = self.walker.notes.append
        self.splits = find_splits(root, ignored=["dev"] if first_rules else [])
        self.train_folder = self.splits.get("train", root)
        self.val_folder = self.splits.get("val")
        test = self.splits.get("test")
        if test and not self.val_folder and (subfolders(test) or find_label_file(test)):
            self.val_folder = test  # but not a competition's test images, which have no labels
        self.fraction = 0 if self.val_folder else args.val_fraction

    def for_training(self, validate: bool) -> Folder:
        train, held, classes = self.training
        self._note_unread(self.val_folder)
        if len(classes) < 2:
            raise DataError(
                f"{train.root} needs a folder of images for each of two classes or more; it holds "
                f"{_contents(train.root)}.\n{PREPARE_HINT}"
            )
        self._check(train)
        if self.fraction:
            self.note(
                f"note: {len(held):,} of {len(held) + len(train):,} images are held out for "
                f"validation (--val-fraction {self.fraction:g} of each class), as {self.root} has "
                f"no validation split: it holds {some(subfolders(self.root))}"
            )
        elif self.args.val_fraction not in (0, VAL_FRACTION):
            self.note("note: the data has its own validation split, so --val-fraction is not used")
        if not validate:
            return Folder(train, ImageList(self.root, []), classes)
        if not self.val_folder and not held:
            raise DataError(
                f"{self.root} needs a folder named val, or a --val-fraction above 0 and two images "
                f"of a class; it holds {some(subfolders(self.root))}"
            )
        val = self._split(self.val_folder, classes) if self.val_folder else held
        val.skipped = train.skipped = train.skipped + val.skipped
        return Folder(train, self._to_score(val, classes, train), classes)

    def for_evaluation(self) -> Folder:
        folder = self.splits.get("test") if self.args.split == "test" else self.val_folder
        if folder is None and self.args.split == "test":
            raise DataError(f"--split test needs {self.root / 'test'}, with a folder per class")
        self._note_unread(folder)
        silent = _Reader(self.root, self.args)  # for the training images, which are not the point
        silent.walker.skip_bad = True
        has_training = "train" in self.splits or folder is None
        classes = self.saved.get("classes")
        if not classes:  # weights that come without names
            classes = silent.training[2] if has_training else subfolders(folder or self.root)
        if folder is None:
            val, seen = self._unless_trained_on(classes, silent)
            return Folder(None, self._to_score(val, classes, seen), list(classes))
        train = silent.training[0] if has_training else None
        val = self._to_score(self._split(folder, classes), classes, train)
        if not self.args.score_copies and self._sampled(folder, val.samples()):
            raise DataError(_may_be_trained_on(folder))  # the data has been split anew
        return Folder(None, val, list(classes))

    @cached_property
    def training(self) -> tuple[ImageList, ImageList, list[str]]:
        """The training folder: the images to train on, those held out, and the classes."""
        folder, args, walker = self.train_folder, self.args, self.walker
        if self.splits and "train" not in self.splits:
            raise DataError(_unclear_splits(self.root))
        others = [name for name in subfolders(self.root) if split_named(name) in ("val", "test")]
        walker.apart = [(self.root / name).resolve() for name in others if self.splits]
        if self.fraction:  # a link to a neighbour could put one image on both sides
            walker.apart.append(folder.resolve())
        if self.saved and not self.first_rules:  # a file that has become empty keeps its place
            empty_at_first = set(self.saved.get("empty", []))
            walker.keeps_empty = lambda name: name not in empty_at_first
        unreadable = read_unreadable(args.evaluate.parent if args.evaluate else args.output)
        classes: list[str] = []
        held_samples: list[tuple[str, int]] = []

        def samples() -> Iterator[tuple[str, int]]:
            for class_name, names in walker.class_folders(folder):
                recorded = {name for name in unreadable if name.startswith(f"{class_name}/")}
                if recorded:  # so does an unreadable one that has been removed
                    names = sorted(recorded.union(names), key=_walk_order)
                if not names:
                    self.note(f"note: {folder / class_name} holds no images, so it is not a class")
                    continue
                chosen = held_out(names, self.fraction)
                held_samples.extend((name, len(classes)) for name in names if name in chosen)
                yield from ((name, len(classes)) for name in names if name not in chosen)
                classes.append(class_name)

        train = ImageList(folder, samples())
        held = ImageList(folder, held_samples)
        walker.note_others(folder)
        train.reading = {
            "empty": list(walker.skipped),
            "held_out": " ".join(_tag(name) for name, _ in held_samples),
            "depth_checked": not self.saved,
        }
        train.unreadable = held.unreadable = unreadable
        train.skipped = list(walker.skipped.values())
        for name, problem in unreadable.items():
            if not os.path.lexists(folder / name):
                self.note(f"skipped: {folder / name}, which was unreadable and is gone")
                train.skipped.append(problem)
        return train, held, classes

    def lists_saved_images(self) -> bool:
        """Whether this reading gives the training images that the checkpoint describes."""
        try:
            train = self.training[0]
        except DataError:
            return False
        if self.saved.get("listing"):
            return train.digest(content=False) == self.saved["listing"]
        if self.saved.get("digest"):
            return train.digest() == self.saved["digest"]
        return len(train) == self.saved.get("count")

    def _unless_trained_on(
        self, classes: Sequence[str], silent: _Reader
    ) -> tuple[ImageList, ImageList]:
        """What to score of class folders that have no split, and what the run may have seen.

        That is all of them, unless they are the run's training folder, which may have grown.
        """
        folder, count = self.train_folder, self.saved.get("count") or 0
        self.walker.apart = [folder.resolve()] if self.fraction else []
        pairs = [(name, key) for key, names in self.walker.class_folders(folder) for name in names]
        sample, seen = self.saved.get("sample"), self._sampled(folder, pairs)
        allowed: set[str] | None = None  # the tags of the images to score, unless it is all
        if sample and "held_out" in self.saved:
            estimate = count * len(seen) / len(sample)  # of all here that the run trained on
            same_names = any(name in sample for name in seen)
            if 2 * estimate > min(count, len(pairs)):  # the run's own folder
                allowed = set(self.saved["held_out"].split()) if same_names else set()
            elif len(seen) > 1 and count > len(sample):  # another, with more copies than were seen
                allowed = set()
        elif self.saved and silent.lists_saved_images():
            allowed = {_tag(name) for name, _ in silent.training[1].samples()}
        elif 0 < count <= len(pairs):  # without a sample, any folder this large could be its own
            allowed = set()
        scored = [pair for pair in pairs if allowed is None or _tag(pair[0]) in allowed]
        if allowed and scored:
            seen = [name for name, _ in pairs if _tag(name) not in allowed]
            self.note(
                f"note: {folder} is the run's training folder, so only the {len(scored):,} images "
                "that it held out are used"
            )
        elif pairs and not scored and not self.args.score_copies:
            raise DataError(_may_be_trained_on(folder))
        val = self._labelled(folder, scored or pairs, classes)
        return val, ImageList(folder, ((name, 0) for name in seen))

    def _sampled(self, folder: Path, pairs: Iterable[tuple[str, object]]) -> list[str]:
        """Those of the images that have the bytes of one in the checkpoint's training sample."""
        wanted = set((self.saved.get("sample") or {}).values())
        sizes = {int(each.partition("-")[0]) for each in wanted}
        candidates = (name for name, _ in pairs if _size(folder / name) in sizes)
        return [name for name in candidates if fingerprint(folder / name) in wanted]

    def _split(self, folder: Path, classes: Sequence[str]) -> ImageList:
        """A validation or test folder, labelled by place in the training `classes`."""
        if split_named(folder.name) == "test" and not self.args.evaluate:
            self.note(f"note: validating on {folder}, so any choice is made on test data")
        elif folder.name != "val":
            self.note(f"note: validating on {folder}")
        self.walker.apart = [self.train_folder.resolve()] if "train" in self.splits else []
        self.walker.keeps_empty, self.walker.skipped = lambda name: False, {}
        if folder.resolve() in self.walker.apart:
            raise DataError(f"{folder} is the training folder, by a link; remove the link")
        known = {fold(name) for name in classes}
        if not any(fold(name) in known for name in subfolders(folder)):
            return self._labelled(folder, self._flat(folder, known), classes)
        groups = self.walker.class_folders(folder)
        pairs = ((name, class_name) for class_name, names in groups for name in names)
        return self._labelled(folder, pairs, classes)

    def _flat(self, folder: Path, known: set[str]) -> list[tuple[str, str]]:
        """(image, class name) pairs from a label file, sorted by class."""
        file = find_label_file(folder)
        if file is None:
            raise DataError(
                f"{folder} has no labels: it holds {_contents(folder)}, and no folder of a "
                f"training class.\nSort it into {folder.name}/<class>/, add "
                f"{' or '.join(LABEL_FILES)}, or move it away. {PREPARE_HINT}"
            )
        labels = read_labels(file, known)
        keys = {name: image_key(name) for name in self.walker.walk(folder)}
        for name, key in keys.items():
            if key not in labels:
                raise DataError(f"{file} has no label for {folder / name}")
        self.note(f"note: the labels of {folder} come from {file}")
        absent = {key for key in labels if fold(labels[key]) in known}.difference(keys.values())
        if absent:
            self.note(
                f"warning: {len(absent):,} of the images that {file} lists are missing, and are "
                f"not scored: {some(sorted(absent))}"
            )
        return sorted(((name, labels[key]) for name, key in keys.items()), key=lambda pair: pair[1])

    def _labelled(
        self, folder: Path, pairs: Iterable[tuple[str, str]], classes: Sequence[str]
    ) -> ImageList:
        """From (image, class name) pairs. A name may differ from training's in case or form."""
        labels = {name: label for label, name in enumerate(classes)}

        def label_of(name: str) -> int:
            if name not in labels:
                alike = [each for each in classes if fold(each) == fold(name)]
                if len(alike) != 1:
                    options = " or ".join(map(ascii, alike))
                    cause = f"could be {options}" if alike else "is no training class"
                    raise DataError(f"{folder} has images of {name!r}, which {cause}")
                self.note(f"note: taking {name!a} in {folder} for the training class {alike[0]!a}")
                labels[name] = labels[alike[0]]
            return labels[name]

        images = ImageList(folder, ((name, label_of(class_name)) for name, class_name in pairs))
        images.skipped = list(self.walker.skipped.values())
        self.walker.note_others(folder)
        return images

    def _to_score(
        self, val: ImageList, classes: Sequence[str], train: ImageList | None
    ) -> ImageList:
        """Validation without the images that are in the training set too."""
        self._check(val)
        if train and len(train) > MAX_COMPARED and not self.args.score_copies:
            self.note(
                f"note: with over {MAX_COMPARED:,} training images, validation is not searched "
                "for copies of them; `vision-recipes prepare` does that"
            )
        elif train and not self.args.score_copies:
            val = _without_copies(val, train)
        if not val:
            raise DataError(
                f"every validation image in {val.root} is a copy of a training image; "
                "remove the copies, or pass --score-copies"
            )
        if val.copies:
            self.note(
                f"note: {val.copies:,} of {val.copies + len(val):,} validation images are in the "
                "training set too, and are not scored (--score-copies scores them)"
            )
        absent = sorted(set(classes) - {classes[label] for label in np.unique(val.labels)})
        if absent:
            self.note(f"note: no validation images of {some(absent)}")
        return val

    def _check(self, images: ImageList) -> None:
        if not images:
            raise DataError(f"{images.root} holds no images in class folders")
        paths = map(images.path, range(len(images)))
        if (self.args.skip_bad_images or images.skipped) and not any(map(is_readable, paths)):
            raise DataError(f"no image in {images.root} is readable, of {len(images):,}")
        if not self.saved or (self.args.evaluate and self.saved.get("depth_checked")):
            check_bit_depth(images)

    def _note_unread(self, scored: Path | None) -> None:
        """No folder of images beside the splits is passed over in silence."""
        for name in subfolders(self.root) if self.splits else []:
            folder = self.root / name
            if folder not in (self.train_folder, scored) and holds_images(folder):
                is_test = folder == self.splits.get("test") and subfolders(folder)
                hint = "; --evaluate with --split test scores them" if is_test else ""
                self.note(f"note: the images in {folder} are not used{hint}")


def split_named(name: str) -> str | None:
    """The split (train, val or test), for any of that split's names in any case."""
    return next((split for split, names in SPLIT_NAMES.items() if fold(name) in names), None)


def find_splits(root: Path, ignored: Sequence[str] = ()) -> dict[str, Path]:
    """The folder of each split, or nothing if the folders in `root` are classes.

    Splits have folders or a label file within. So train/ beside bus/ is a class, as valid/ may be.
    """
    folders = {name.lower(): root / name for name in reversed(subfolders(root))}
    splits: dict[str, Path] = {}
    for split, names in SPLIT_NAMES.items():
        for name in names:
            if name in folders and name not in ignored:
                splits.setdefault(split, folders[name])
    labelled = any(find_label_file(splits[split]) for split in splits.keys() - {"train"})
    return splits if labelled or any(map(subfolders, splits.values())) else {}


def refuse_ambiguous(root: Path) -> None:
    """Stop if the folders that would be read as classes could be splits, or the reverse."""
    splits, folders = find_splits(root), subfolders(root)
    if splits:
        others = [name for name in folders if not split_named(name) and holds_images(root / name)]
        if others and splits.keys() == {"train"}:
            raise DataError(
                f"{splits['train']} could be the training split, or a class beside {some(others)}."
                "\nIf it is the split, name it as the data folder. If it is a class, move all the "
                "class folders into a new train/."
            )
        return
    words = "|".join(TRAIN_NAMES + VAL_NAMES + TEST_NAMES)
    split_word = re.compile(rf"(?<![a-z])({words})(set|data)?(?![a-z])")  # as in seg_train
    alike = [name for name in folders if split_word.search(name.lower())]
    never_classes = any(name.lower() in ("val", "validation", *TEST_NAMES) for name in folders)
    inner = Counter(name for folder in folders for name in subfolders(root / folder))
    same_within = sum(count > 1 for count in inner.values()) > 1
    if 2 * len(alike) > len(folders) or never_classes or same_within:
        raise DataError(_unclear_splits(root))


def _unclear_splits(root: Path) -> str:
    return (
        f"{root} needs a folder train/ with a folder per class; it holds {some(subfolders(root))}. "
        "If those are splits, name them train and val; if they are classes, move them into a new "
        f"train/.\n{PREPARE_HINT}"
    )


def _may_be_trained_on(folder: Path) -> str:
    return (
        f"the run may have trained on images in {folder}, and cannot tell which.\n"
        "Name the run's data folder as it was, or pass --score-copies to score them all."
    )


def held_out(names: Sequence[str], fraction: float = VAL_FRACTION) -> set[str]:
    """Those of one class's files that go to validation. Two files or more give both sides some.

    Files are ranked by a hash of their name without its folders. So no seed matters, and adding a
    file moves at most one other between the sides.
    """
    if not 0 <= fraction < 1:
        raise DataError(f"--val-fraction must be at least 0 and below 1, not {fraction}")
    if fraction == 0 or len(names) < 2:
        return set()
    count = min(max(round(fraction * len(names)), 1), len(names) - 1)
    return set(sorted(names, key=_rank)[:count])


def _rank(name: str) -> tuple[bytes, str]:
    base = unicodedata.normalize("NFC", name.rpartition("/")[2])  # macOS decomposes accents
    return hashlib.sha256(base.encode(errors="surrogateescape")).digest(), name


def _tag(name: str) -> str:
    """A short stand-in for an image's name, by which a checkpoint lists its hold-out."""
    composed = unicodedata.normalize("NFC", name)
    return hashlib.sha256(composed.encode(errors="surrogateescape")).hexdigest()[:12]


def _walk_order(name: str) -> tuple[list[str], str]:
    *folders, file = name.split("/")
    return folders, file


def _without_copies(val: ImageList, train: ImageList) -> ImageList:
    """Compare sizes, then a few bytes, then all: each round reads only what the last one left."""
    val_paths = [f"{val.root}/{name}" for name, _ in val.samples()]
    suspects, originals = val_paths, [f"{train.root}/{name}" for name, _ in train.samples()]
    for describe in (_size, _middle, fingerprint):
        keys = {path: describe(path) for path in suspects}
        wanted = set(filter(None, keys.values()))
        found = {path: key for path in originals if (key := describe(path)) in wanted}
        shared = set(found.values())
        suspects, originals = [path for path in suspects if keys[path] in shared], list(found)
    copies = set(suspects)
    kept = ImageList(
        val.root, (s for s, path in zip(val.samples(), val_paths) if path not in copies)
    )
    kept.skipped, kept.unreadable, kept.copies = val.skipped, val.unreadable, len(copies)
    return kept


def _size(path: str | Path) -> int:
    with suppress(OSError):
        return os.stat(path).st_size  # noqa: PTH116
    return 0


def _middle(path: str | Path) -> int:
    """A checksum of a kilobyte where images differ, unlike their headers and margins."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return 1 + zlib.crc32(file.read(1024))
    return 0


def fingerprint(path: str | Path) -> str:
    """A file's size and a digest of its bytes. Empty if it cannot be opened."""
    with suppress(OSError):
        content = Path(path).read_bytes()
        return f"{len(content)}-{hashlib.sha256(content).hexdigest()[:32]}"
    return ""


def find_label_file(folder: Path) -> Path | None:
    places = [folder, *list(folder.resolve().parents)[:4]]  # Kaggle's file is four levels up
    candidates = (place / name for place in places for name in LABEL_FILES)
    return next((path for path in candidates if path.exists()), None)


def read_labels(path: Path, known: set[str]) -> dict[str, str]:
    """The class of each `image_key`. `known` holds the folded class names.

    They are the first two columns, unless Kaggle's header says otherwise.
    """
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")
    lines = [line for line in text.splitlines() if line.strip()]
    marks = [mark for mark in "\t;,|" if 2 * sum(mark in line for line in lines) > len(lines)]
    try:
        rows = list(csv.reader(lines, delimiter=marks[0] if marks else " ", skipinitialspace=True))
    except csv.Error as error:  # it names the limit on a cell's length
        raise DataError(f"cannot read {path} as a table of labels: {error}") from error
    labels: dict[str, str] = {}
    columns = [0, 1]
    for row in rows:
        header = [fold(cell) for cell in row]
        if "imageid" in header and "predictionstring" in header:
            columns = [header.index("imageid"), header.index("predictionstring")]
        elif len(row) > max(columns) and row[columns[1]].strip():
            image, label = (row[column].strip() for column in columns)
            label = label if fold(label) in known else label.split()[0]  # boxes follow the class
            if labels.setdefault(image_key(image), label) != label:
                raise DataError(f"{path} gives {image} two labels")
    return labels


def image_key(name: str) -> str:
    """An image's name without folders, suffix or case, which label files give as they please."""
    path = Path(fold(name).replace("\\", "/"))
    return path.stem if path.suffix in SUFFIXES else path.name


def fold(name: str) -> str:
    """One spelling for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def spread(count: int) -> list[int]:
    """A sample of the indices below `count`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, SAMPLE_SIZE)).round().astype(int).tolist()


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more or "nothing"


def _contents(folder: Path) -> str:
    return some(sorted(path.name for path in folder.iterdir() if not is_junk(path.name)))


def printable(text: object) -> str:
    """Escape the bytes of a file name that are not UTF-8, which `print` would refuse."""
    return str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
