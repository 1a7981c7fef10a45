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
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Tuple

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
SPLIT_NAMES = {  # of each split's names, the first that exists is used
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
VAL_FRACTION = 0.2
LABEL_FILES = ("val_annotations.txt", "LOC_val_solution.csv")  # Tiny ImageNet's and Kaggle's

SKIP_HINT = "mend or remove it, or pass --skip-bad-images"
HEIC_HINT = "HEIC images need `pip install pillow-heif`"
PREPARE_HINT = "`vision-recipes prepare` converts other layouts (CSV labels, parquet, tar shards)."

Box = Tuple[int, int, int, int]  # left, top, right, bottom
Groups = Dict[str, List[str]]  # each class's images, as paths below their split's folder


class DataError(ValueError):
    """A mistake in the user's data, which gets a short message and no traceback."""

    is_usage_error = True

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UnreadableImage(DataError):
    """A file that is not an image that Pillow can decode."""

    name: str | None = None  # its path in the training folder, if that is where it is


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


def load_crop(path: Path, choose: Callable[[int, int], Box], size: int) -> tuple[Image.Image, Box]:
    """The upright image, and the box in it that `choose(width, height)` picks.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale, if that leaves the box `size` pixels each way.
    """
    with open_image(path) as file:
        if file.format not in ("JPEG", "MPO"):
            image = _decode(file)
            return image, choose(*image.size)
        width, height = file.size[::-1] if _orientation(file) >= 5 else file.size
        left, top, right, bottom = choose(width, height)
        image = _decode(file, shrink=min(right - left, bottom - top) // size)
        x, y = image.width / width, image.height / height
        return image, (round(left * x), round(top * y), round(right * x), round(bottom * y))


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
    names = list(_walk(root, Counter())) if root.is_dir() else []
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
        self._names, self._ends, labels = bytearray(), array("q", [0]), array("q")
        for name, label in samples:
            self._names += os.fsencode(name)
            self._ends.append(len(self._names))
            labels.append(label)
        self.labels = np.asarray(labels)
        self.skipped: list[str] = []  # why the listing left each bad image out
        self.copies = 0  # validation images left out because training has the same bytes
        self.unreadable: dict[str, str] | None = None  # the run's records, in a training folder
        self.reading: dict[str, Any] = {}  # what training left out, for the checkpoint

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """The image's path below `root`."""
        start, end = self._ends[index : index + 2]
        return os.fsdecode(bytes(self._names[start:end]))

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def samples(self) -> Iterator[tuple[str, int]]:
        return zip(map(self.name, range(len(self))), self.labels.tolist())

    def digest(self, content: bool = True) -> str:
        """Changes with any name, label or place in the order, but not with `root`."""
        digest = hashlib.sha256(self._ends.tobytes() + self.labels.tobytes() + self._names)
        for index in self.namesakes() if content else []:
            digest.update(hashlib.sha256(self.path(index).read_bytes()).digest())
        return digest.hexdigest()

    def namesakes(self) -> Iterator[int]:
        """An image of each class whose files are named as another's are: 1.jpg, 2.jpg...

        Only their bytes would show that two such classes have swapped folders.
        """
        labels, firsts = np.unique(self.labels, return_index=True)
        first_names = [self.path(index).name for index in firsts]
        uses = Counter(first_names)
        for label in (label for label, name in zip(labels, first_names) if uses[name] > 1):
            for index in np.flatnonzero(self.labels == label).tolist():
                recorded = self.name(index) in (self.unreadable or {})
                if not recorded and is_readable(self.path(index)):
                    yield index
                    break


def list_images(folder: Path, apart: Sequence[Path] = ()) -> list[str]:
    """The images at any depth below `folder`, as relative paths. A note counts all else.

    Links are followed, unless they loop or lead into one of the folders to keep `apart`.
    """
    others: Counter[str] = Counter()
    names = list(_walk(folder, others, [each.resolve() for each in apart]))
    if others:
        counts = some([f"{count} {kind}" for kind, count in others.most_common()])
        hint = f"; {HEIC_HINT}" if others.keys() & {".heic", ".heif", ".hif"} else ""
        _note(f"other files in {folder}, left out: {counts}{hint}")
    return names


def _walk(
    folder: Path, others: Counter[str], apart: Sequence[Path] = (), above: Sequence[Path] = ()
) -> Iterator[str]:
    """A folder's own images by name, then its subfolders'. It counts the rest in `others`."""
    if len(above) > MAX_DEPTH:
        raise DataError(f"{above[1]} has folders nested over the limit of {MAX_DEPTH} deep")
    above = [*above, folder.resolve()]
    folders = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        name, suffix = entry.name, os.path.splitext(entry.name)[1].lower()  # noqa: PTH122 (faster)
        if is_junk(name):
            if name[0] == "." and name != ".ipynb_checkpoints" and holds_images(folder / name):
                others[f"hidden folder of images ({entry.path})"] += 1
        elif entry.is_symlink() and _leads_astray(folder / name, apart, above):
            others[f"link that loops or could mix the splits ({entry.path})"] += 1
        elif (folder / name).is_dir() if entry.is_symlink() else entry.is_dir():
            folders.append(name)
        elif suffix in SUFFIXES or (suffix not in ANNOTATIONS and _may_be_image(folder / name)):
            yield name
        else:
            others[suffix or "without a suffix"] += 1
    for name in folders:
        yield from (f"{name}/{each}" for each in _walk(folder / name, others, apart, above))


def _leads_astray(link: Path, apart: Sequence[Path], above: Sequence[Path]) -> bool:
    end = Path(os.path.realpath(link))
    if any(end == folder or end in folder.parents for folder in (*above, *apart)):
        return True
    # The other split's file may itself be a link, into a hidden store that both draw on.
    first_hop = Path(os.path.normpath(above[-1] / os.readlink(link)))
    return any(
        folder in path.parents and not any(map(is_junk, path.relative_to(folder).parts))
        for folder in apart
        for path in (first_hop, end)
    )


def _may_be_image(path: Path) -> bool:
    """For a file without an image's suffix. A broken link counts, so that it is reported."""
    if not path.is_file():
        return not path.exists()
    with suppress(UnreadableImage), open_image(path):
        return True
    return False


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


class Folder(NamedTuple):
    train: ImageList | None  # None under --evaluate
    val: ImageList
    classes: list[str]  # in the order of their labels


def read_folder(root: Path, args: Any, validate: bool = True) -> Folder:
    """The images of a data folder to train on and, if `validate`, those to score.

    `args` is an example's Config. This reads its val_fraction, skip_bad_images, evaluate, split,
    score_copies, output and trained_on (what `describe_data` gave the checkpoint, or None).
    A script without a --split flag leaves `split` empty.
    """
    root = root.expanduser()
    if not root.is_dir():
        hint = f"; {PREPARE_HINT}" if root.exists() else ""
        raise DataError(f"there is no data folder at {root}{hint}")
    folder, val_folder = _choose_folders(root, args)
    fraction = 0 if val_folder else args.val_fraction
    splits = subfolders(root) if folder != root else []
    apart = [root / name for name in splits if split_named(name) in ("val", "test")]
    if fraction:  # a link to a neighbour could put one image on both sides
        apart.append(folder)
    groups = _class_folders(folder, apart, args) if folder.is_dir() else {}
    if args.evaluate:
        return _for_evaluation(folder, groups, val_folder, args)

    train, val, classes = _divide(folder, groups, fraction, args)
    train.skipped = _skip(folder, train.reading["empty"], args)
    for name, problem in (train.unreadable or {}).items():
        if not os.path.lexists(folder / name):
            print(printable(f"skipped: {folder / name}, which was unreadable and is gone"))
            train.skipped.append(problem)
    for name in sorted(groups.keys() - classes):
        _note(f"{folder / name} holds no images, so it is not a class")
    if len(classes) < 2:
        raise DataError(
            f"{folder} needs a folder of images for each of two classes or more; it holds "
            f"{_contents(folder)}.\n{PREPARE_HINT}"
        )
    _check(train, args)
    if not validate:
        return Folder(train, ImageList(root, []), classes)
    if val_folder:
        val = read_split(val_folder, classes, args)
        if args.val_fraction not in (0, VAL_FRACTION):
            _note("the data has its own validation split, so --val-fraction is not used")
    elif val:
        _note(
            f"{len(val):,} of {len(val) + len(train):,} images are held out for validation "
            f"(--val-fraction {fraction:g} of each class), as {root} has no validation split"
        )
    else:
        raise DataError(
            f"{root} needs a folder named val, or a --val-fraction above 0 and two images of a "
            f"class; it holds {_contents(root)}"
        )
    val.skipped = train.skipped = train.skipped + val.skipped
    return Folder(train, _without_copies(val, train, args), classes)


def _choose_folders(root: Path, args: Any) -> tuple[Path, Path | None]:
    """The training folder, which an evaluation may lack, and the split to score if there is one."""
    if args.trained_on is None:
        refuse_ambiguous(root)
    # Version 0.1 did not know dev/, so a run that it began goes on without.
    ignored = ["dev"] if has_first_rules(args.trained_on) and not args.evaluate else []
    splits = find_splits(root, ignored)
    train = splits.get("train", root / "train" if splits else root)
    scored, test = splits.get("val"), splits.get("test")
    if args.evaluate and args.split == "test":
        if not test:
            raise DataError(f"--split test needs {root / 'test'}, with a folder per class")
        scored = test
    elif test and not scored and (subfolders(test) or find_label_file(test)):
        scored = test  # but not a competition's test images, which have no labels
    if not train.is_dir() and not (args.evaluate and scored):
        raise DataError(_unclear_splits(root))
    if scored and scored.name != "val":
        tunes_on_test = scored == test and not args.evaluate
        warning = ", so any choice is made on test data" if tunes_on_test else ""
        _note(f"validating on {scored}{warning}")
    for folder in (root / name for name in subfolders(root) if splits):
        if folder not in (train, scored) and holds_images(folder):
            is_test = args.split and folder == test and subfolders(folder)
            hint = "; --evaluate with --split test scores them" if is_test else ""
            _note(f"the images in {folder} are not used{hint}")
    return train, scored


def has_first_rules(trained_on: Mapping[str, Any] | None) -> bool:
    """Whether version 0.1 began the run. Its checkpoints have no sample of the files."""
    return bool(trained_on and trained_on.get("first_rules", "sample" not in trained_on))


def _class_folders(folder: Path, apart: Sequence[Path], args: Any) -> Groups:
    groups: Groups = {name: [] for name in subfolders(folder)}
    names = list_images(folder, apart)
    if has_first_rules(args.trained_on):  # it took a folder such as ~old~ for junk
        names = [name for name in names if "~/" not in name]
    for name in names:
        if "/" in name:
            groups[name.partition("/")[0]].append(name)
    if strays := sum("/" not in name for name in names):
        _note(f"images in {folder}, left out: {strays} outside any class folder")
    return groups


def _divide(
    folder: Path, groups: Groups, fraction: float, args: Any
) -> tuple[ImageList, ImageList, list[str]]:
    """The images to train on, those held out, and the classes.

    Empty files are left out when a run begins. An image that goes bad later keeps its place in
    the order, even if the user then removes it.
    """
    saved = args.trained_on or {}
    unreadable = read_unreadable(args.evaluate.parent if args.evaluate else args.output)

    def leaving_out(empty: set[str]) -> tuple[ImageList, ImageList, list[str]]:
        classes: list[str] = []
        kept, chosen = [], []
        for class_name, found in groups.items():
            recorded = {name for name in unreadable if name.startswith(f"{class_name}/")}
            names = sorted(set(found) - empty | recorded, key=_walk_order)
            to_hold = held_out(names, fraction)
            kept += [(name, len(classes)) for name in names if name not in to_hold]
            chosen += [(name, len(classes)) for name in names if name in to_hold]
            if names:
                classes.append(class_name)
        train, held = ImageList(folder, kept), ImageList(folder, chosen)
        train.unreadable = held.unreadable = unreadable
        train.reading = {"empty": sorted(empty), "held_out": " ".join(_tag(n) for n, _ in chosen)}
        return train, held, classes

    empty = _empty_files(folder, groups)
    if "empty" in saved:
        return leaving_out(empty.intersection(saved["empty"]))
    # Version 0.1 did not save their names, but its count shows whether they were once whole.
    choices = [leaving_out(empty)]
    if empty and saved:
        choices.append(leaving_out(set()))
    return next((each for each in choices if len(each[0]) == saved.get("count")), choices[0])


def _empty_files(folder: Path, groups: Groups) -> set[str]:
    return {name for names in groups.values() for name in names if not _size(f"{folder}/{name}")}


def _skip(folder: Path, empty: Iterable[str], args: Any) -> list[str]:
    """The problem of each of these empty files, or without --skip-bad-images an error."""
    problems = []
    for path in (folder / name for name in sorted(empty)):
        problem = printable(f"cannot read {path}: {'empty' if path.exists() else 'a broken link'}")
        if not args.skip_bad_images:
            raise UnreadableImage(f"{problem}; {SKIP_HINT}")
        print(f"skipped: {problem}")
        problems.append(problem)
    return problems


def read_split(folder: Path, classes: Sequence[str], args: Any) -> ImageList:
    """Every image of a validation or test folder, labelled by place in the training `classes`."""
    root = folder.parent
    apart = [root / name for name in subfolders(root) if split_named(name) == "train"]
    if folder.resolve() in map(Path.resolve, apart):
        raise DataError(f"{folder} is the training folder, by a link; remove the link")
    known = {fold(name) for name in classes}
    if any(fold(name) in known for name in subfolders(folder)):
        return _labelled(folder, _class_folders(folder, apart, args), classes, args)
    file = find_label_file(folder)
    if file is None:
        raise DataError(
            f"{folder} has no labels: it holds {_contents(folder)}, and no folder of a "
            f"training class.\nSort it into {folder.name}/<class>/, add "
            f"{' or '.join(LABEL_FILES)}, or move it away. {PREPARE_HINT}"
        )
    labels, names = read_labels(file, known), list_images(folder, apart)
    groups: Groups = {class_name: [] for class_name in sorted(set(labels.values()))}
    for name in names:
        if image_key(name) not in labels:
            raise DataError(f"{file} has no label for {folder / name}")
        groups[labels[image_key(name)]].append(name)
    _note(f"the labels of {folder} come from {file}")
    absent = {key for key in labels if fold(labels[key]) in known} - set(map(image_key, names))
    if absent:
        _note(
            f"{len(absent):,} of the images that {file} lists are missing: {some(sorted(absent))}"
        )
    return _labelled(folder, groups, classes, args)


def _labelled(folder: Path, groups: Groups, classes: Sequence[str], args: Any) -> ImageList:
    """Images to score. A class's name may differ from training's in case or Unicode form."""
    empty = _empty_files(folder, groups)
    labels = {name: label for label, name in enumerate(classes)}
    samples = []
    for key in (key for key in groups if groups[key]):
        alike = [key] if key in labels else [each for each in classes if fold(each) == fold(key)]
        if len(alike) != 1:
            options = " or ".join(map(ascii, alike))
            cause = f"could be {options}" if alike else "is no training class"
            raise DataError(f"{folder} has images of {key!r}, which {cause}")
        if key != alike[0]:
            _note(f"taking {key!a} in {folder} for the training class {alike[0]!a}")
        samples += [(name, labels[alike[0]]) for name in groups[key] if name not in empty]
    images = ImageList(folder, samples)
    images.skipped = _skip(folder, empty, args)
    _check(images, args)
    if absent := sorted(labels.keys() - {classes[label] for _, label in samples}):
        _note(f"no validation images of {some(absent)}")
    return images


def _check(images: ImageList, args: Any) -> None:
    paths = map(images.path, range(len(images)))
    if not images or (args.skip_bad_images and not any(map(is_readable, paths))):
        raise DataError(f"{images.root} holds no readable images in class folders")
    if not has_first_rules(args.trained_on):
        check_bit_depth(images)


def _for_evaluation(folder: Path, groups: Groups, val_folder: Path | None, args: Any) -> Folder:
    """The split to score. Without one, all of `groups`, unless the run trained on that folder."""
    saved = args.trained_on or {}
    classes = saved.get("classes") or [name for name in groups if groups[name]]
    originals = [name for names in groups.values() for name in names]
    if val_folder:
        classes = classes or subfolders(val_folder)
        val = read_split(val_folder, classes, args)
    elif tags := _held_out_by_run(folder, groups, args):
        held = {name for name in originals if _tag(name) in tags}
        originals = [name for name in originals if name not in held]
        groups = {key: [name for name in names if name in held] for key, names in groups.items()}
        val = _labelled(folder, groups, classes, args)
        _note(
            f"{folder} is the run's training folder, so only the {len(val):,} images that it held "
            "out are used"
        )
    else:
        val, originals = _labelled(folder, groups, classes, args), []
        # Without a sample of the training files, any folder this large could hold them all.
        if not saved.get("sample") and 0 < (saved.get("count") or 0) <= len(val):
            _refuse_as_trained_on(folder, args)
    train = ImageList(folder, ((name, 0) for name in originals))
    return Folder(None, _without_copies(val, train, args), list(classes))


def _held_out_by_run(folder: Path, groups: Groups, args: Any) -> set[str]:
    """The tags of the images that the run held out, if this is its folder, wherever it now is."""
    saved = args.trained_on or {}
    if "held_out" in saved:
        same = [fingerprint(folder / name) == was for name, was in saved["sample"].items()]
        return set(saved["held_out"].split()) if 2 * sum(same) > len(same) else set()
    if saved.get("count"):  # an older checkpoint knows its folder only unchanged
        train = _divide(folder, groups, args.val_fraction, args)[0]
        if len(train) == saved["count"] and saved.get("digest") in (None, train.digest()):
            return set(train.reading["held_out"].split())
    return set()


def _without_copies(val: ImageList, train: ImageList, args: Any) -> ImageList:
    """Leave out the images that have the bytes of one in `train`, or in the checkpoint's sample."""
    if args.score_copies:
        return val
    if len(train) > MAX_COMPARED:
        _note(
            f"with over {MAX_COMPARED:,} training images, validation is not searched for copies "
            "of them; `vision-recipes prepare` does that"
        )
        train = ImageList(train.root, [])
    samples = {f"{val.root}/{name}": (name, label) for name, label in val.samples()}
    copies = _same_bytes(list(samples), [f"{train.root}/{name}" for name, _ in train.samples()])
    sample = (args.trained_on or {}).get("sample")
    if args.evaluate and sample:
        sizes = {int(each.partition("-")[0]) for each in sample.values()}
        suspects = (path for path in samples.keys() - copies if _size(path) in sizes)
        found = {path for path in suspects if fingerprint(path) in sample.values()}
        # Each sampled file stands for others, which cannot be recognised.
        if len(found) * (args.trained_on["count"] / len(sample) - 1) >= 1:
            _refuse_as_trained_on(val.root, args)
        copies |= found
    kept = ImageList(val.root, (samples[path] for path in samples if path not in copies))
    kept.skipped, kept.unreadable, kept.copies = val.skipped, val.unreadable, len(copies)
    if not kept:
        raise DataError(
            f"every validation image in {val.root} is a copy of a training image; "
            "remove the copies, or pass --score-copies"
        )
    if copies:
        _note(
            f"{len(copies):,} of {len(val):,} validation images are in the training set too, and "
            "are not scored (--score-copies scores them)"
        )
    return kept


def _refuse_as_trained_on(folder: Path, args: Any) -> None:
    if not args.score_copies:
        raise DataError(
            f"the run may have trained on images in {folder}, and cannot tell which.\n"
            "Name the run's data folder as it was, or pass --score-copies to score them all."
        )


def _same_bytes(suspects: list[str], originals: list[str]) -> set[str]:
    """Compare sizes, then a few bytes, then all: each round reads only what the last one left."""
    for describe in (_size, _middle, fingerprint):
        keys = {path: describe(path) for path in suspects}
        wanted = set(filter(None, keys.values()))
        found = {path: key for path in originals if (key := describe(path)) in wanted}
        shared = set(found.values())
        suspects, originals = [path for path in suspects if keys[path] in shared], list(found)
    return set(suspects)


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
    words = "|".join(name for names in SPLIT_NAMES.values() for name in names)
    split_word = re.compile(rf"(?<![a-z])({words})(set|data)?(?![a-z])")  # as in seg_train
    alike = [name for name in folders if split_word.search(name.lower())]
    never_classes = any(
        name.lower() in ("val", "validation", "test", "testing") for name in folders
    )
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


def _note(text: str) -> None:
    print(f"note: {printable(text)}")
