"""Read a folder of pictures sorted by class, in whatever state people and systems left it.

For a tidy folder the samples, their order and their labels are torchvision's ImageFolder's.
"""

from __future__ import annotations

import csv
import os
import re
import sys
import unicodedata
import warnings
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

MAX_PIXELS = 80_000_000  # 320 MB once decoded
BAD = -1  # the label of a picture that could not be read
SKIP_HINT = "mend or remove it, or pass --skip-bad-pictures"
VAL_NAMES = ("val", "valid", "validation", "test")
LABEL_FILES = ("val_annotations.txt", "LOC_val_solution.csv")  # Tiny ImageNet's and Kaggle's
JUNK = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|(eh)?thumbs\.db|desktop\.ini|icon\r|.*zone\.identifier|.*~",
    re.IGNORECASE,
)
NEVER_PICTURES = {".txt", ".xml", ".json", ".csv"}  # annotations, too many to look into
# Pillow recognises these formats too, but cannot decode them by itself.
STUBS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
SUFFIXES = {
    suffix
    for suffix, kind in Image.registered_extensions().items()
    if kind == "MPO" or (kind in Image.OPEN and kind not in STUBS)
}
FORMATS = [kind for kind in Image.ID if kind not in STUBS]


def load_picture(path: Path) -> Image.Image:
    """Decode to 8-bit RGB, upright by its EXIF tag, and on white where it is transparent."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about damaged tags, which leave the pixels whole
            with Image.open(path, formats=FORMATS) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels")
                file.load()
                picture: Image.Image = file
                with suppress(Exception):  # a bad tag is never fatal
                    picture = ImageOps.exif_transpose(file) or file
                return _to_rgb(picture)
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = "not a picture" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ValueError(f"cannot read {path}: {cause}") from error


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode[0] in "IF":  # deep grey: white is 65,535 for integers and 1 for floats
        levels = np.asarray(picture) / (1 if picture.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its grey levels are neither 16-bit nor from 0 to 1")
        picture = Image.fromarray((255 * levels).round().astype(np.uint8))
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


class Pictures:
    """Paths and labels in three flat tensors, which loader workers share.

    A list of a million strings would be copied into each worker as it is read.
    """

    def __init__(self, root: Path, samples: Iterable[tuple[str, int]]) -> None:
        self.root = root
        names, ends, labels = bytearray(), array("q", [0]), array("q")
        for name, label in samples:
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
        self._names, self._ends, self.labels = (
            torch.from_numpy(np.asarray(part)) for part in (names, ends, labels)
        )

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        start, end = self._ends[index : index + 2].tolist()
        return self.root / os.fsdecode(self._names[start:end].numpy().tobytes())


class Scanner:
    """Lists the splits of one data folder. `say` hears of all that is odd but no reason to stop."""

    def __init__(self, root: Path, skip_bad: bool, say: Callable[[str], object] = print) -> None:
        self.root, self.skip_bad, self.say = root.expanduser(), skip_bad, say
        self.skipped: list[str] = []  # why each bad picture was left out
        self._others: Counter[str] = Counter()

    def train(self, folder: Path | None = None) -> tuple[Pictures, list[str]]:
        """The training pictures, and the class names in the order of their labels."""
        folder, classes = folder or self._split(("train", "training")), []

        def samples() -> Iterator[tuple[str, int]]:
            for name, pictures in self._class_folders(folder):
                if pictures:
                    classes.append(name)
                    yield from ((picture, len(classes) - 1) for picture in pictures)
                else:
                    self.say(f"note: {folder / name} holds no pictures, so it is not a class")

        pictures = self._collect(folder, samples())
        if len(classes) < 2:
            raise ValueError(f"{folder} needs a folder of pictures for each of two classes or more")
        return pictures, classes

    def class_names(self) -> list[str]:
        """For weights that come without names: the training classes, or else validation's."""
        with suppress(FileNotFoundError):
            return self.train()[1]
        return [entry.name for entry in _entries(self._split(VAL_NAMES)) if entry.is_dir()]

    def val(self, classes: Sequence[str], folder: Path | None = None) -> Pictures:
        """The validation pictures, labelled by their place in the training `classes`."""
        folder = folder or self._split(VAL_NAMES)
        if folder.name.lower() == "test":
            self.say(f"note: validating on {folder}, so whatever it chooses is chosen on test data")
        elif folder.name != "val":
            self.say(f"note: validating on {folder}")
        known = {_fold(name) for name in classes}
        if any(_fold(entry.name) in known for entry in _entries(folder)):
            groups = self._class_folders(folder)
        else:
            groups = self._flat_groups(folder, known)
        labelled = ((self._label(name, classes, folder), group) for name, group in groups if group)
        pictures = self._collect(folder, ((p, label) for label, group in labelled for p in group))
        if not pictures:
            raise ValueError(f"{folder} holds no pictures in class folders")
        absent = sorted(set(classes) - {classes[label] for label in pictures.labels.unique()})
        if absent:
            self.say(f"note: no validation pictures of {_some(absent)}")
        return pictures

    def walk(self, folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
        """The pictures at any depth below `folder`, as relative paths. Links are followed."""
        if folder.resolve() in above:  # a link that leads back up
            return
        entries = _entries(folder)
        yield from (prefix + e.name for e in entries if not e.is_dir() and self._is_picture(e))
        for entry in filter(os.DirEntry.is_dir, entries):
            yield from self.walk(Path(entry), f"{prefix}{entry.name}/", (*above, folder.resolve()))

    def _split(self, names: Sequence[str]) -> Path:
        if not self.root.is_dir():
            raise FileNotFoundError(f"there is no data folder at {self.root}")
        found = [entry.name for entry in _entries(self.root) if entry.is_dir()]
        matches = [each for name in names for each in found if each.lower() == name]
        if not matches:
            raise FileNotFoundError(
                f"{self.root} needs a folder named {' or '.join(names)}; it holds {_some(found)}"
            )
        return self.root / matches[0]

    def _class_folders(self, folder: Path) -> Iterator[tuple[str, list[str]]]:
        for entry in _entries(folder):
            if entry.is_dir():
                yield (
                    entry.name,
                    list(self.walk(Path(entry), f"{entry.name}/", (folder.resolve(),))),
                )
            elif self._is_picture(entry):
                self._others["outside any class folder"] += 1

    def _flat_groups(self, folder: Path, known: set[str]) -> Iterator[tuple[str, list[str]]]:
        places = [folder, *list(folder.resolve().parents)[:4]]  # Kaggle's file is four levels up
        files = [
            place / name for place in places for name in LABEL_FILES if (place / name).exists()
        ]
        if not files:
            found = _some([entry.name for entry in _entries(folder)])
            raise ValueError(
                f"{folder} has no labels: it holds {found}, and no folder of a training class.\n"
                f"Sort it into {folder.name}/<class>/, or add {' or '.join(LABEL_FILES)}."
            )
        labels = _read_labels(files[0], known)
        groups: dict[str, list[str]] = {}
        for picture in self.walk(folder):
            if _key(picture) not in labels:
                raise ValueError(f"{files[0]} has no label for {folder / picture}")
            groups.setdefault(labels[_key(picture)], []).append(picture)
        self.say(f"note: the labels of {folder} come from {files[0]}")
        return iter(sorted(groups.items()))

    def _label(self, name: str, classes: Sequence[str], folder: Path) -> int:
        if name in classes:
            return classes.index(name)
        alike = [each for each in classes if _fold(each) == _fold(name)]
        if len(alike) != 1:
            cause = (
                f"could be {' or '.join(map(ascii, alike))}" if alike else "is no training class"
            )
            raise ValueError(f"{folder} has pictures of {name!r}, which {cause}")
        self.say(f"note: taking {name!a} in {folder} for the training class {alike[0]!a}")
        return classes.index(alike[0])

    def _is_picture(self, entry: os.DirEntry[str]) -> bool:
        suffix = Path(entry.name).suffix.lower()
        if suffix in SUFFIXES or not entry.is_file():
            if entry.is_file() and entry.stat().st_size > 0:
                return True
            problem = f"cannot read {entry.path}: {'empty' if entry.is_file() else 'a broken link'}"
            if not self.skip_bad:
                raise ValueError(f"{problem}; {SKIP_HINT}")
            self.say(f"skipped: {problem}")
            self.skipped.append(problem)
            return False
        if suffix not in NEVER_PICTURES:
            with suppress(Exception), Image.open(entry.path, formats=FORMATS):
                return True
        self._others[suffix or "without a suffix"] += 1
        return False

    def _collect(self, folder: Path, samples: Iterable[tuple[str, int]]) -> Pictures:
        self._others.clear()
        pictures = Pictures(folder, samples)
        if self._others:
            counts = [f"{count} {kind}" for kind, count in self._others.most_common()]
            self.say(f"note: other files in {folder}, left out: {_some(counts)}")
        return pictures


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((e for e in entries if not JUNK.fullmatch(e.name)), key=lambda e: e.name)


def _read_labels(path: Path, known: set[str]) -> dict[str, str]:
    """Class by picture, from the first two columns. A header labels no picture, so is harmless."""
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", "replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    marks = [mark for mark in "\t;,|" if 2 * sum(mark in line for line in lines) > len(lines)]
    labels: dict[str, str] = {}
    for row in csv.reader(lines, delimiter=[*marks, " "][0], skipinitialspace=True):
        cells = [cell.strip() for cell in row if cell.strip()]
        if len(cells) > 1:
            name = cells[1] if _fold(cells[1]) in known else cells[1].split()[0]  # boxes follow
            if labels.setdefault(_key(cells[0]), name) != name:
                raise ValueError(f"{path} gives {cells[0]} two labels")
    return labels


def _key(picture: str) -> str:
    """A picture's name without folders, suffix or case, which label files give as they please."""
    path = Path(_fold(picture).replace("\\", "/"))
    return path.stem if path.suffix in SUFFIXES else path.name


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more or "nothing"


class PictureDataset(Dataset):
    """Gives (uint8 picture, label, problem) for an index, or for (epoch, index) when training.

    A bad picture comes black, with the label BAD and its problem as text: an exception in a loader
    worker would reach the user as a traceback. Pass each batch through `readable`.
    """

    def __init__(self, pictures: Pictures, transform: Callable[..., Tensor], seed: int = 0) -> None:
        self.pictures, self.transform, self.seed = pictures, transform, seed

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Tensor, int, str]:
        epoch, index = key if isinstance(key, tuple) else (0, int(key))
        label, problem = int(self.pictures.labels[index]), ""
        try:
            picture = load_picture(self.pictures.path(index))
        except ValueError as error:
            picture, label, problem = Image.new("RGB", (8, 8)), BAD, str(error)
        with torch.random.fork_rng(devices=[]):  # the same draws in any worker, on any rank
            torch.default_generator.manual_seed(mix_seeds(self.seed, epoch, index))
            return self.transform(picture), label, problem


def mix_seeds(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def readable(batch: Sequence, skipped: set[str] | None) -> tuple[Tensor, Tensor]:
    """A batch's good pictures and labels. Problems go into `skipped`; without one, they raise."""
    images, labels, problems = batch
    if not any(problems):
        return images, labels
    if skipped is None:
        raise OSError(f"{next(filter(None, problems))}; {SKIP_HINT}")
    for problem in set(filter(None, problems)) - skipped:
        print(f"skipped: {problem}", flush=True)
        skipped.add(problem)
    return images[labels != BAD], labels[labels != BAD]


def unlabelled_batches(
    places: Sequence[Path], transform: Callable[..., Tensor], skip_bad: bool
) -> Iterator[tuple[list[Path], Tensor]]:
    """The pictures in these files and folders, with their paths. Notes go to standard error."""
    say = partial(print, file=sys.stderr)
    scanner, paths = Scanner(Path(), skip_bad, say), []
    for place in places:
        found = [place / name for name in scanner.walk(place)] if place.is_dir() else [place]
        if not (found and place.exists()):
            raise FileNotFoundError(f"there is no picture at {place}")
        paths += found
    for start in range(0, len(paths), 32):
        loaded = []
        for path in paths[start : start + 32]:
            try:
                loaded.append((path, transform(load_picture(path))))
            except ValueError as error:
                if not skip_bad:
                    raise ValueError(f"{error}; {SKIP_HINT}") from error
                say(f"skipped: {error}")
        if loaded:
            yield [path for path, _ in loaded], torch.stack([image for _, image in loaded])


def train_transform(size: int, *more: Callable) -> Callable[..., Tensor]:
    crop, flip = transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()
    return transforms.Compose([crop, flip, *more, transforms.PILToTensor()])


def val_transform(size: int, resize: int = 0, bicubic: bool = False) -> Callable[..., Tensor]:
    """Resize the short side (by default to 8/7 of `size`: 256 for 224), and take the centre."""
    method = transforms.InterpolationMode("bicubic" if bicubic else "bilinear")
    steps = [transforms.Resize(resize or round(size * 8 / 7), method), transforms.CenterCrop(size)]
    return transforms.Compose([*steps, transforms.PILToTensor()])


def normalise(images: Tensor) -> Tensor:
    """uint8 to float32, by ImageNet's mean and deviation. Do it by the batch, on the device."""
    normalised = images.to(torch.float32, copy=True)
    for channel, (mean, deviation) in enumerate([(0.485, 0.229), (0.456, 0.224), (0.406, 0.225)]):
        normalised[:, channel].sub_(255 * mean).div_(255 * deviation)  # no copy from the host
    return normalised
