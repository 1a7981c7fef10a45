"""Recognise SRC's own split by its names, and keep it; or make one as the examples would."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from .samples import Stored, say, some
from image_folder import TRAIN_NAMES, VAL_FRACTION, VAL_NAMES, held_out
from image_folder.labels import fold

SPLITS = ("train", "val", "test")
SPLIT_BY_NAME = {
    **dict.fromkeys(TRAIN_NAMES, "train"),
    **{name: "test" if name.startswith("test") else "val" for name in (*VAL_NAMES, "dev", "eval")},
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def split_called(name: str) -> str | None:
    """The split that has exactly this name, in any case."""
    return SPLIT_BY_NAME.get(fold(name))


def split_mentioned(name: str) -> str | None:
    """The one split in a name such as trainLabels.csv or imagenet-val-0003.tar."""
    words = (re.sub("(set|data)$", "", word) for word in WORD.findall(name))
    splits = set(map(split_called, words)) - {None}
    return splits.pop() if len(splits) == 1 else None


def split_of_folders(path: str, label: str = "") -> str | None:
    """The split of a folder on this relative path. A class of vehicles may be called train."""
    folders = [folder for folder in path.split("/")[:-1] if fold(folder) != fold(label)]
    return next(filter(None, map(split_mentioned, reversed(folders))), None)


def split_of_file(path: str) -> str | None:
    return split_mentioned(path.rpartition("/")[2]) or split_of_folders(path)


def splits_of_files(paths: Sequence[str]) -> dict[str, str | None]:
    """The split of each shard that is to be read, with the training shards first."""
    splits = {path: split_of_file(path) for path in paths}
    others = [path for path in paths if not splits[path]]
    if others and "train" in splits.values():  # such as SVHN's "extra"
        say(f"note: left out, as neither train, val nor test: {some(others)}")
        paths = [path for path in paths if splits[path]]
    ordered = sorted(paths, key=lambda path: SPLITS.index(splits[path] or "train"))
    return {path: splits[path] for path in ordered}


def divide(images: Sequence[Stored], fraction: float | None) -> tuple[list[Stored], list[Stored]]:
    """The readable training and validation images."""
    # Unreadable ones count in the split, as they do for the examples, which meet them only later.
    train, val = _keep_or_make_split(images, fraction)
    train = [image for image in train if not image.problem]
    val = _of_training_classes([image for image in val if not image.problem], train)
    return train, val


def _keep_or_make_split(
    images: Sequence[Stored], fraction: float | None
) -> tuple[list[Stored], list[Stored]]:
    train, val, test = ([each for each in images if each.split == split] for split in SPLITS)
    if not train:
        if val and test:
            raise ValueError("SRC has validation and test images, but no training images")
        say(f"note: SRC has only {'validation' if val else 'test'} images; dividing those")
        return _hold_out(val or test, fraction)
    if not (val or test):
        return _hold_out(train, fraction)
    if fraction:
        say("note: SRC has its own split, so --val-fraction is not used")
    if not val:
        say("note: the test split becomes val/, so whatever it chooses is chosen on test data")
    elif test:
        say(f"note: left out the {len(test):,} images of the test split")
    return train, val or test


def _hold_out(
    images: Sequence[Stored], fraction: float | None
) -> tuple[list[Stored], list[Stored]]:
    fraction = fraction or VAL_FRACTION
    classes: dict[str, dict[str, Stored]] = defaultdict(dict)
    for image in images:
        # The last part decides the side. The others tell apart files of one name.
        classes[image.label][f"{image.origin}/{image.base_name}"] = image
    train: list[Stored] = []
    val: list[Stored] = []
    for members in classes.values():
        held = held_out(list(members), fraction)
        for name, image in members.items():
            (val if name in held else train).append(image)
    if not val:
        raise ValueError(
            f"no two images have the same label ({some(classes)}), so none can be held out; "
            "check --label-column"
        )
    say(
        f"note: SRC has no validation split, so {len(val):,} of {len(images):,} images are held "
        f"out (--val-fraction {fraction:g} of each class)"
    )
    return train, val


def _of_training_classes(val: Sequence[Stored], train: Sequence[Stored]) -> list[Stored]:
    """The examples refuse a validation class that training lacks."""
    classes = {image.label for image in train}
    counts = Counter(image.label for image in val)
    if len(classes) < 2 or classes.isdisjoint(counts):
        raise ValueError(
            "training needs two classes or more, and validation one of them. The readable images "
            f"are of {some(sorted(classes))} in training, and of {some(counts)} in validation"
        )
    for label in sorted(counts.keys() - classes):
        say(f"warning: left out {counts[label]:,} validation images of {label!r}: not in training")
    return [image for image in val if image.label in classes]
