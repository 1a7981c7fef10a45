"""Choose the images that calibrate a quantized model, and the ones that evaluate it.

Calibration measures the range of each layer's values, on training images taken from each class in
turn. Evaluation uses val/, or else the images that the run held out of its class folders. If those
cannot be identified, there is no accuracy, and only the agreement with the original counts.

Where validation images are few, training images that were not used for calibration make up the
number. They never count towards accuracy; verdict.py only checks that their answers do not change.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vision_recipes import images
from vision_recipes.images import by_class, round_robin
from vision_recipes.ship.batches import read_batches
from vision_recipes.ship.exports import Export, View
from vision_recipes.text import printable

from .verdict import ENOUGH_IMAGES

CALIBRATION_IMAGES = 128  # or one of each class, if that is more
MAX_VALIDATION_IMAGES = 5000
IMAGES_OF_A_CLASS = 20  # evaluate each class on this many, adding training images if needed
BATCH_SIZE = 8
MAX_KEPT_BYTES = 256e6  # of decoded images; a larger sample is decoded again for each model


class Entry(NamedTuple):
    path: Path
    class_name: str  # as the model spells it
    is_validation: bool


class Sample:
    """Images as batches of the model's input. It can be iterated over many times."""

    def __init__(self, entries: list[Entry], view: View, skip_bad: bool) -> None:
        self.view, self.kept = view, []
        fits = len(entries) * 3 * view.image_size**2 <= MAX_KEPT_BYTES
        paths, readable = [entry.path for entry in entries], set()
        for batch, pixels in read_batches(view.pixels, paths, BATCH_SIZE, skip_bad):
            readable.update(batch)
            if fits:
                self.kept.append(pixels)
        self.entries = [entry for entry in entries if entry.path in readable]

    def __len__(self) -> int:
        """The number of batches."""
        return len(self.kept) or math.ceil(len(self.entries) / BATCH_SIZE)

    def __iter__(self) -> Iterator[np.ndarray]:
        if self.kept:
            return iter(self.kept)
        paths = [entry.path for entry in self.entries]
        return (pixels for _, pixels in read_batches(self.view.pixels, paths, BATCH_SIZE, False))


def list_images(
    root: Path, export: Export, val_fraction: float | None
) -> tuple[list[Entry], list[Entry]]:
    """The images that the model may have trained on, and those that it has not."""
    if images.find_splits(root, lambda _note: None).keys() & {"val", "test"}:
        train, listed = images.list_for_training(root, 0, print)
        val = images.without_seen(listed, "", export.training_sets)
        if copies := len(listed.files) - len(val.files):
            print(f"note: {copies:,} validation images are training images too, and are left out")
    else:
        listed = images.list_for_scoring(root, "val", print)
        val = find_hold_out(listed, export.training_sets, val_fraction)
        held = set(val.files)
        train = listed._replace(files=[file for file in listed.files if file not in held])

    ours, theirs = {*map(images.fold, export.classes)}, {*map(images.fold, train.classes)}
    if unknown := [name for name in train.classes if images.fold(name) not in ours]:
        raise ValueError(
            f"{root} has classes that the model lacks: {printable(images.some(unknown))}; "
            "name the folder that it was trained on"
        )
    if absent := [name for name in export.classes if images.fold(name) not in theirs]:
        print(f"note: {root} has no images to test these classes: {printable(images.some(absent))}")
    return as_entries(train, export.classes, False), as_entries(val, export.classes, True)


def find_hold_out(
    split: Any, training_sets: list[tuple[int, float]], val_fraction: float | None
) -> Any:
    """The images that the run held out of these class folders, or none if that is unknown."""
    counts = [count for count, _ in training_sets if count]
    if not counts and val_fraction is not None:  # an older export: rely on --val-fraction
        train, _ = images.hold_out(split, val_fraction)
        counts, training_sets = [len(train.files)], [(len(train.files), val_fraction)]
    with suppress(images.DataError):  # raised if the folder is not as it was in training
        unseen = images.without_seen(split, "", training_sets)
        # Require that a full training set was removed: a smaller folder may be a part of one.
        if any(len(split.files) - len(unseen.files) >= count for count in counts):
            return unseen
    print(f"note: cannot tell which images in {split.folder} were held out; accuracy is not shown")
    return split._replace(files=[])


def as_entries(split: Any, classes: list[str], is_validation: bool) -> list[Entry]:
    labels = images.ImageFiles(split._replace(classes=classes), transform=None).targets
    entries = [Entry(path, classes[i], is_validation) for path, i in zip(split.paths(), labels)]
    random.Random(0).shuffle(entries)  # so that the first few are a fair sample
    return entries


def choose_images(train: list[Entry], val: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The images to calibrate on, and those to evaluate on. No image is in both lists."""
    train_classes = by_class(train)
    per_class = min(IMAGES_OF_A_CLASS, MAX_VALIDATION_IMAGES // len(train_classes))
    evaluation = dict.fromkeys(val[:MAX_VALIDATION_IMAGES])  # a set that keeps its order
    for members in by_class(val):  # a rare class may have missed that sample
        evaluation.update(dict.fromkeys(members[:per_class]))

    counts = Counter(entry.class_name for entry in evaluation)
    # A third of each class, rounded up, is kept for calibration.
    for entry in round_robin([members[: 2 * len(members) // 3] for members in train_classes]):
        if len(evaluation) < ENOUGH_IMAGES or counts[entry.class_name] < per_class:
            evaluation[entry] = None
            counts[entry.class_name] += 1

    others = round_robin(by_class([entry for entry in train if entry not in evaluation]))
    return others[: max(CALIBRATION_IMAGES, len(train_classes))], list(evaluation)
