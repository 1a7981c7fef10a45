"""Read a folder of images: a folder for each class, alone or under train/, val/ and test/.

The file reads downwards: decoding, the Dataset, listing, and knowing which images were trained on.
It needs only Pillow and NumPy, so you can copy it into any project.
"""

from __future__ import annotations

import hashlib
import math
import os
import random
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

T = TypeVar("T")

MAX_PIXELS = 80_000_000  # 320 MB once decoded. A JPEG may have four times as many, and is halved.
MAX_ASPECT = 1000  # to resize the short side of a longer strip could take gigabytes
MAX_HASHED = 200_000  # a larger training set would take too long to read at the start
Image.MAX_IMAGE_PIXELS = 2 * MAX_PIXELS  # Pillow refuses at twice this
PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # bytes; Pillow's 1 MB is less than some colour profiles

DECODERS = {*Image.registered_extensions().values()} & {*Image.OPEN, "MPO"}
DECODERS -= {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow knows but cannot decode these
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in DECODERS}
FORMATS = ["JPEG", *(kind for kind in Image.ID if kind in DECODERS)]  # tried in this order
ANNOTATIONS = {".txt", ".xml", ".json", ".csv"}  # never images, so they are not opened
JUNK = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier|.*\.\w+~",
    re.IGNORECASE,
)
SPLITS = {"train": "train(ing)?", "val": "val(id|idation)?|dev", "test": "test(ing)?"}
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS.values())})(set|data)?(?![a-z])")
LABEL_FILES = ("val_annotations.txt", "LOC_val_solution.csv")  # Tiny ImageNet's and Kaggle's
PREPARE = "`vision-recipes prepare` converts other layouts"


class DataError(ValueError):
    """Data that cannot be used as it is."""


class UnreadableImage(DataError):
    """A file that cannot be decoded."""


# Decoding


def load_image(path: Path, crop: RandomCrop | None = None) -> Image.Image:
    """Decode to 8-bit RGB, upright by its EXIF tag, and on white where it is transparent.

    A `crop` is drawn before decoding, so that a large JPEG can be decoded at 1/2, 1/4 or 1/8 scale.
    """
    with open_image(path) as file:
        width, height = file.size
        left, top, right, bottom = crop.draw_box(width, height) if crop else (0, 0, width, height)
        shrink = min(right - left, bottom - top) // crop.size if crop else 1
        shrink = max(shrink, 2 if width * height > MAX_PIXELS else 1)
        file.draft(None, (max(width // shrink, 1), max(height // shrink, 1)))
        if file.width * file.height > MAX_PIXELS or max(file.size) > MAX_ASPECT * min(file.size):
            raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels, or of {MAX_ASPECT} to 1")
        try:
            file.load()
        except OSError:  # which is also how a decoder says that it ran out of memory
            np.empty(8 * width * height, np.uint8)  # raises MemoryError if that was the cause
            raise
        x, y = file.width / width, file.height / height
        return to_rgb(file.crop((left * x, top * y, right * x, bottom * y)) if crop else file)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """As Image.open, but whatever a damaged file raises becomes an UnreadableImage."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, which leave the pixels whole
            with Image.open(path, formats=FORMATS) as file:
                yield file
    except MemoryError:  # the machine's fault, so never a reason to skip the image
        raise
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"cannot read {path}: not an image{heic_hint([path])}") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UnreadableImage(f"cannot read {path}: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """What `load_image` makes of an image that is already decoded. It may be turned in place."""
    with suppress(Exception):  # a damaged tag is no reason to lose the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # deep grey, which `convert` would clip
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its grey levels are neither 16-bit nor from 0 to 1")
        image = Image.fromarray((255 * levels).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def heic_hint(paths: Sequence[Path]) -> str:
    is_heic = any(path.suffix.lower() in {".heic", ".heif"} - SUFFIXES for path in paths)
    return "; HEIC images need `pip install pillow-heif`" if is_heic else ""


class RandomCrop:
    """The crop of torchvision's RandomResizedCrop, for an image that is then resized to `size`.

    `scale` bounds the crop's part of the image's area. A crop is nearly square, or with
    `whole_image` nearly of the image's own shape, so that a tall or wide one keeps its ends.
    """

    def __init__(self, size: int, scale: Sequence[float], whole_image: bool = False) -> None:
        self.size, self.scale, self.whole_image = size, scale, whole_image

    def __call__(self, image: Image.Image) -> Image.Image:
        return image.crop(self.draw_box(*image.size))

    def draw_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        shape = width / height if self.whole_image else 1
        for _ in range(10):
            area = width * height * random.uniform(*self.scale)
            aspect = shape * (4 / 3) ** random.uniform(-1, 1)
            columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < columns <= width and 0 < rows <= height:
                left, top = random.randint(0, width - columns), random.randint(0, height - rows)
                break
        else:  # none fitted: take as much of the centre as the aspect ratio allows
            columns = min(width, round(height * shape * 4 / 3))
            rows = min(height, round(width / shape * 4 / 3))
            left, top = (width - columns) // 2, (height - rows) // 2
        return left, top, left + columns, top + rows


def drawn_image() -> Image.Image:
    """A synthetic test image, which shows any change to a transform's crop, size or colours.

    It is tall, low in contrast and has a border, since some transforms change only such images.
    """
    patches = np.random.RandomState(0).randint(32, 192, size=(14, 10, 3), dtype=np.uint8)
    framed = ImageOps.expand(Image.fromarray(patches), border=1)
    return framed.resize((300, 400), Image.Resampling.NEAREST)


# The Dataset


class File(NamedTuple):
    path: str  # below its split's folder
    class_name: str


class Split(NamedTuple):
    folder: Path
    files: list[File]
    classes: list[str]  # in the order of their labels

    def paths(self) -> list[Path]:
        return [self.folder / file.path for file in self.files]


class ImageFiles:
    """A Dataset of (transform(image), label). A file that is bad raises UnreadableImage."""

    def __init__(self, split: Split, transform: Callable) -> None:
        self.split, self.transform = split, transform
        names = dict.fromkeys(file.class_name for file in split.files)
        labels = {name: label for label, name in enumerate(split.classes)}
        labels.update({name: _label_of(name, split) for name in names if name not in labels})
        self.targets = [labels[file.class_name] for file in split.files]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.split.folder / self.split.files[index].path
        is_compose = type(self.transform).__name__ == "Compose"  # torchvision's v1 or v2
        steps: Any = [*vars(self.transform)["transforms"]] if is_compose else [self.transform]
        image = load_image(path, crop=steps.pop(0) if isinstance(steps[0], RandomCrop) else None)
        for step in steps:
            image = step(image)
        return image, self.targets[index]


def _label_of(name: str, split: Split) -> int:
    """The label of a class whose name differs from training's in case or Unicode form."""
    alike = [each for each in split.classes if fold(each) == fold(name)]
    if len(alike) != 1:
        cause = f"could be {' or '.join(map(ascii, alike))}" if alike else "is not a training class"
        raise DataError(f"{split.folder} has images of {name!r}, which {cause}; {PREPARE}")
    return split.classes.index(alike[0])


def fold(name: str) -> str:
    """One spelling for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold().strip()


# Listing. For a tidy folder, the order and the labels are those of torchvision's ImageFolder.


def list_for_training(root: Path, val_fraction: float, say: Callable) -> tuple[Split, Split]:
    """The images to train on, and those to validate on. `say` prints the notes."""
    splits = find_splits(root, say)
    if splits and "train" not in splits:
        raise _unclear_splits(root)
    train = _list_split(splits.get("train", root), say)
    if len(train.classes) < 2:
        raise DataError(f"{train.folder} needs two classes or more, each in a folder; {PREPARE}")
    scored = splits.get("val") or splits.get("test")
    if not scored:
        train, val = hold_out(train, val_fraction)
        say(f"note: there is no val/, so {len(val.files):,} images are held out (--val-fraction)")
        return train, val
    if "val" not in splits:
        say(f"note: validating on {scored}, so settings that you choose are tuned to the test data")
    if val_fraction not in (0, 0.2):
        say(f"note: --val-fraction is not used, as there is {scored}")
    val = _list_split(scored, say)
    if absent := {*map(fold, train.classes)} - {*map(fold, val.classes)}:
        say(f"note: {scored} has no images of {some(sorted(absent))}")
    return train, val._replace(classes=train.classes)


def list_for_scoring(root: Path, split: str, say: Callable) -> Split:
    """The images of the split "val" or "test". A folder without splits is listed whole."""
    splits = find_splits(root, say)
    if split == "test" and "test" not in splits:
        raise DataError(f"--split test needs {root / 'test'}, with a folder for each class")
    found = _list_split(splits.get(split) or splits.get("test") or splits.get("train") or root, say)
    # For weights that name no classes, the training folder says which ones there are.
    trained = [each.name for each in subfolders(splits["train"])] if "train" in splits else []
    has_all = {*map(fold, found.classes)} <= {*map(fold, trained)}
    return found._replace(classes=trained) if has_all else found


def hold_out(split: Split, fraction: float) -> tuple[Split, Split]:
    """Divide a split in two. Empty files and broken links are never held out."""
    sizes = [path.stat().st_size if path.is_file() else 0 for path in split.paths()]
    held = held_out([file for file, size in zip(split.files, sizes) if size], fraction)
    train = split._replace(files=[file for file in split.files if file not in held])
    return train, split._replace(files=[file for file in split.files if file in held])


def held_out(files: Sequence[File], fraction: float) -> set[File]:
    """That fraction of each class, chosen by a hash of the file names, so no seed matters."""

    def name_hash(file: File) -> tuple[bytes, str]:
        name = unicodedata.normalize("NFC", Path(file.path).name)  # macOS decomposes accents
        return hashlib.sha256(name.encode(errors="surrogateescape")).digest(), file.path

    by_class = defaultdict(list)
    for file in sorted(files, key=name_hash):
        by_class[file.class_name].append(file)
    held: set[File] = set()
    for members in by_class.values():
        count = max(round(fraction * len(members)), 1) if fraction else 0
        held.update(members[: min(count, len(members) - 1)])  # at least one is left to train on
    return held


def find_images(folder: Path, say: Callable) -> list[str]:
    """The images at any depth, as paths below `folder`. A note counts the other files."""
    images, others = [], []
    for name in _walk(folder):
        suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122 (much faster than a Path)
        if suffix in SUFFIXES or (suffix not in ANNOTATIONS and _opens(folder / name)):
            images.append(name)
        else:
            others.append(Path(name))
    if others:
        counts = Counter(path.suffix.lower() or "without a suffix" for path in others)
        kinds = some([f"{count} {kind}" for kind, count in counts.most_common()])
        say(f"note: other files in {folder} are left out: {kinds}{heic_hint(others)}")
    return images


def find_splits(root: Path, say: Callable) -> dict[str, Path]:
    """The folder of each split, or nothing if the folders in `root` are classes."""
    if not root.is_dir():
        raise DataError(f"there is no data folder at {root}")
    folders = subfolders(root)
    splits = _named_splits(root)
    if not any(map(subfolders, splits.values())):  # without subfolders, train/ is a class like bus/
        if _look_like_splits(folders):
            raise _unclear_splits(root)
        return {}
    for folder in folders:
        if folder not in splits.values() and find_images(folder, _quiet):
            if splits.keys() == {"train"}:
                raise _unclear_splits(root)
            say(f"note: the images in {folder} are not used")
    if "test" in splits and not subfolders(splits["test"]):
        del splits["test"]  # it has no labels, as in a competition
    return splits


def _unclear_splits(root: Path) -> DataError:
    return DataError(
        f"{root} holds {some([each.name for each in subfolders(root)])}. If those are splits, "
        f"name them train and val; if they are classes, move them into a new train/.\n{PREPARE}."
    )


def _named_splits(root: Path) -> dict[str, Path]:
    by_name = {folder.name.lower(): folder for folder in subfolders(root)}
    return {
        split: by_name[name]
        for split, pattern in SPLITS.items()
        for name in sorted(by_name, key=lambda name: (name != "dev", -len(name)))  # val/ wins
        if re.fullmatch(pattern, name)
    }


def _look_like_splits(folders: list[Path]) -> bool:
    """True for test/, for seg_train/ and seg_test/, or if two folders have the same subfolders."""
    names = [folder.name.lower() for folder in folders]
    inner = Counter(each.name for folder in folders for each in subfolders(folder))
    return (
        not {"val", "validation", "test", "testing"}.isdisjoint(names)
        or sum(bool(SPLIT_WORD.search(name)) for name in names) > len(names) / 2
        or sum(count > 1 for count in inner.values()) > 1
    )


def _list_split(folder: Path, say: Callable) -> Split:
    names = find_images(folder, say)
    files = [File(name, name.partition("/")[0]) for name in names if "/" in name]
    is_flat = {file.class_name for file in files} <= {"images"}
    if is_flat and (table := find_label_file(folder)):
        files = label_by_table(names, table)
        say(f"note: the labels of {folder} come from {table}")
    if not files:
        raise DataError(f"{folder} has no labels: it needs a folder for each class; {PREPARE}")
    if len(files) < len(names):
        say(f"note: {len(names) - len(files):,} images in {folder} are in no class, and left out")
    check_bit_depth([folder / file.path for file in sample(files)])
    return Split(folder, files, sorted({file.class_name for file in files}))


def find_label_file(folder: Path) -> Path | None:
    places = [folder, *list(folder.resolve().parents)[:4]]  # Kaggle's file is four levels up
    candidates = (place / name for place in places for name in LABEL_FILES)
    return next(filter(Path.is_file, candidates), None)


def label_by_table(names: list[str], table: Path) -> list[File]:
    """Both tables are published with lines of an image's name, its class, and then boxes."""
    lines = table.read_text("utf-8-sig", errors="replace").splitlines()
    rows = [re.split(r"[\s,]+", line) for line in lines]
    labels = {Path(row[0]).stem: row[1] for row in rows if len(row) > 1 and row[1]}
    for name in names:
        if Path(name).stem not in labels:
            raise DataError(f"{table} has no label for {name}, or is not as published; {PREPARE}")
    return [File(name, labels[Path(name).stem]) for name in names]


def check_bit_depth(paths: Sequence[Path]) -> None:
    """Refuse 16-bit files that hold 12 bits, say, as they would all decode near black."""
    brightest = []
    for path in sample(paths):
        with suppress(UnreadableImage), open_image(path) as file:
            is_deep = file.mode[0] == "I" or ";16" in str(getattr(file, "tile", ""))
            if is_deep and file.format in ("PNG", "TIFF", "PPM"):
                brightest.append(np.asarray(load_image(path)).max())  # from 0 to 255
    # One dark image says nothing of the set.
    if brightest and len(brightest) >= min(3, len(paths)) and max(brightest) <= 64:
        bits = next(bits for bits in (8, 10, 12, 14) if max(brightest) <= 2 ** (bits - 8))
        raise DataError(
            f"the 16-bit images such as {paths[0]} hold only {bits}-bit levels, so they would be "
            f"read too dark.\nScale them: vision-recipes prepare SRC DEST --bit-depth {bits}"
        )


def is_mostly_tall(folder: Path) -> bool:
    """Whether most images are so tall or wide that a centre crop would drop over half."""
    verdicts = []
    for name in sample(find_images(folder, _quiet) if folder.is_dir() else []):
        with suppress(UnreadableImage), open_image(folder / name) as file:
            verdicts.append(max(file.size) > 2 * min(file.size))
    return sum(verdicts) > len(verdicts) / 2


def sample(items: Sequence[T]) -> Sequence[T]:
    """About 32 of the items, evenly spread."""
    return items[:: max(1, len(items) // 32)]


def _walk(folder: Path, above: Sequence[Path] = ()) -> Iterator[str]:
    """A folder's own files by name, then its subfolders'. A link that leads back up is ignored."""
    real = folder.resolve()
    if any(real == each or real in each.parents for each in above):
        return
    folders, files = _entries(folder)
    yield from files
    for name in folders:
        yield from (f"{name}/{each}" for each in _walk(folder / name, [*above, real]))


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _entries(folder)[0]]


def _entries(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its folders and of its files, sorted and without junk."""
    folders: list[str] = []
    files: list[str] = []
    for entry in os.scandir(folder):
        if not JUNK.fullmatch(entry.name):
            is_folder = Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
            (folders if is_folder else files).append(entry.name)
    return sorted(folders), sorted(files)


def _opens(path: Path) -> bool:
    with suppress(UnreadableImage):
        if path.is_file():  # and no pipe, which would wait for a writer
            with open_image(path):
                return True
    return False


def some(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _quiet(_note: str) -> None:
    pass


# Which images were trained on


def file_digests(paths: Sequence[Path]) -> Iterator[str]:
    """A digest of each file's bytes, which identifies a copy under any name."""

    def digest(path: Path) -> str:
        with suppress(OSError):
            if content := path.read_bytes():
                return hashlib.sha256(content).hexdigest()[:16]
        return ""  # whoever loads this image will name its problem

    with ThreadPool(8) as pool:
        yield from pool.imap(digest, paths, chunksize=16)


def dataset_digest(dataset: Any) -> str:
    """A digest of a Dataset's length and `targets`, and of any file names and sampled files."""
    parts = [len(dataset), np.asarray(getattr(dataset, "targets", [])).tolist()]
    if isinstance(dataset, ImageFiles):
        folder, files, _ = dataset.split
        parts += [files, [*file_digests([folder / file.path for file in sample(files)])]]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def without_seen(split: Split, digests: str, unhashed: Sequence[tuple[int, float]]) -> Split:
    """Keep only the images that a model has not trained on.

    `digests` are those of its training files, joined by spaces. For each training set that was
    not hashed, `unhashed` has the number of its images and its --val-fraction.
    """
    seen, files = set(digests.split()), split.files
    is_val_or_test = re.fullmatch(f"{SPLITS['val']}|{SPLITS['test']}", split.folder.name.lower())
    trained = []
    if not is_val_or_test:
        for count, fraction in unhashed:
            trained += _find_training_set(split.folder, count, fraction)
    elif (unhashed or not seen) and (beside := _named_splits(split.folder.parent).get("train")):
        trained = [beside / name for name in find_images(beside, _quiet)]
    if len(trained) <= MAX_HASHED:
        seen.update(filter(None, file_digests(trained)))
    elif not is_val_or_test:
        known = set(trained)
        files = [file for file in files if split.folder / file.path not in known]
    if seen:
        own = file_digests([split.folder / file.path for file in files])
        files = [file for file, digest in zip(files, own) if digest not in seen]
    return split._replace(files=files)


def _find_training_set(folder: Path, count: int, fraction: float) -> list[Path]:
    """The images in these class folders that a run without hashes was trained on.

    If the folders split into its number of training images, they are taken to be its own data.
    """
    everything = _list_split(folder, _quiet)
    train, _ = hold_out(everything, fraction)
    if len(train.files) == count:
        return train.paths()
    if len(everything.files) < count:
        return []
    raise DataError(
        f"the weights may have been trained on images in {folder}, and do not say which.\n"
        "Name their data folder as it was, or pass --score-copies if these images are new to them."
    )
