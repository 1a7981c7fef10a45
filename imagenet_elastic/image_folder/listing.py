"""From a data folder to its labelled training and validation images."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from .decoding import load_picture
from .labels import LABEL_FILES, find_label_file, fold, image_key, read_labels
from .pictures import Pictures
from .splits import (
    PREPARE_HINT,
    TRAIN_NAMES,
    VAL_FRACTION,
    VAL_NAMES,
    held_out,
    is_test,
    named_folders,
    train_folder,
    val_folder,
)
from .unreadable import UnreadableRecord
from .walking import Walker, entries, is_folder, some, subfolders


class Scanner(Walker):
    """Lists the splits of one data folder. `say` hears of all that is odd but no reason to stop.

    Without a validation folder, `val_fraction` of each class is held out. With a `run_folder`,
    unreadable training images are recorded there, and removing them does not change the listing.
    """

    def __init__(
        self,
        root: Path,
        skip_bad: bool,
        say: Callable[[str], object] = print,
        val_fraction: float = VAL_FRACTION,
        run_folder: Path | None = None,
    ) -> None:
        super().__init__(skip_bad, say)
        self.root = root.expanduser()
        self.val_fraction = val_fraction
        self._record = UnreadableRecord(run_folder)
        self._removed: set[str] = set()
        self._held_out: dict[str, list[str]] = {}  # by class
        self._train: Pictures | None = None

    def record_in(self, run_folder: Path) -> None:
        """Name the run folder after the listing, for a new run that had none until then."""
        self._record.run_folder = run_folder

    def train(self, folder: Path | None = None) -> tuple[Pictures, list[str]]:
        """The training images, and the class names in the order of their labels.

        A `folder` that is given is taken whole.
        """
        fraction = 0 if folder or val_folder(self.root) else self.val_fraction
        if not fraction and self.val_fraction not in (0, VAL_FRACTION):
            self.say("note: the data has its own validation split, so --val-fraction is not used")
        folder = folder or train_folder(self.root)
        self._keep_apart(folder, VAL_NAMES)
        if fraction:  # a link to a neighbour could put one image on both sides
            self._off_limits.append(folder.resolve())
        classes: list[str] = []
        self._train = pictures = Pictures(folder, self._training_samples(folder, fraction, classes))
        pictures.record, pictures.removed = self._record, self._removed
        hint = self.report_left_out(folder)
        if len(classes) < 2:
            raise ValueError(
                f"{folder} needs a folder of images for each of two classes or more; it holds "
                f"{some([entry.name for entry in entries(folder)])}{hint}.\n{PREPARE_HINT}."
            )
        if fraction:
            count = sum(map(len, self._held_out.values()))
            self.say(
                f"note: {count:,} of {count + len(pictures):,} images are held out for validation "
                f"(--val-fraction {fraction:g} of each class), as {self.root} has no validation "
                f"split: it holds {some(subfolders(self.root))}"
            )
        self._require_readable(pictures)
        return pictures, classes

    def class_names(self) -> list[str]:
        """For weights that come without names: the training classes, or else validation's."""
        folder = val_folder(self.root)
        if folder and not named_folders(self.root, TRAIN_NAMES):
            return subfolders(folder)
        return self.train()[1]

    def val(self, classes: Sequence[str], folder: Path | None = None) -> Pictures:
        """The validation images, labelled by their place in the training `classes`."""
        folder = folder or val_folder(self.root)
        pictures = self._val_split(classes, folder) if folder else self._val_held_out(classes)
        absent = sorted(set(classes) - {classes[label] for label in pictures.labels.unique()})
        if absent:
            self.say(f"note: no validation images of {some(absent)}")
        self._require_readable(pictures)
        return pictures

    def warn_if_trained_on(self, train_digest: str | None) -> None:
        """After `val`: held-out images are new only to a model that trained on just the rest."""
        if self._held_out and self._train and self._train.digest() != train_digest:
            self.say(
                "warning: the checkpoint's run had another training set, "
                "so it may have trained on these held-out images"
            )

    def _training_samples(
        self, folder: Path, fraction: float, classes: list[str]
    ) -> Iterator[tuple[str, int]]:
        """One class at a time, to spare memory. Appends each one's name to `classes`."""
        recorded = self._record.read()
        for class_name, names in self._class_folders(folder):
            own = {name for name in recorded if name.startswith(f"{class_name}/")}
            gone = own.difference(names)
            for name in sorted(gone - self._removed):
                self._removed.add(name)
                if not os.path.lexists(folder / name):  # else the walk has just counted it
                    self.skipped.append(recorded[name])
                    self.say(f"skipped: {folder / name}, which was unreadable and is gone")
            if gone:
                names = sorted([*names, *gone], key=_walk_order)
            if not names:
                self.say(f"note: {folder / class_name} holds no images, so it is not a class")
                continue
            held = held_out(names, fraction)
            if held:
                self._held_out[class_name] = [name for name in names if name in held]
            yield from ((name, len(classes)) for name in names if name not in held)
            classes.append(class_name)

    def _val_held_out(self, classes: Sequence[str]) -> Pictures:
        if not self._held_out and self.val_fraction:
            self.train()
        if not self._held_out:
            raise FileNotFoundError(
                f"{self.root} needs a folder named {' or '.join(VAL_NAMES)}, or a --val-fraction "
                f"above 0 and two images of a class; it holds {some(subfolders(self.root))}"
            )
        pictures = self._labelled(train_folder(self.root), self._held_out.items(), classes)
        pictures.record, pictures.removed = self._record, self._removed
        return pictures

    def _val_split(self, classes: Sequence[str], folder: Path) -> Pictures:
        if is_test(folder):
            self.say(f"note: validating on {folder}, so whatever it chooses is chosen on test data")
        elif folder.name != "val":
            self.say(f"note: validating on {folder}")
        self._keep_apart(folder, TRAIN_NAMES)
        if folder.resolve() in self._off_limits:
            raise ValueError(f"{folder} is the training folder, by a link; remove the link")
        known = {fold(name) for name in classes}
        if any(fold(entry.name) in known for entry in entries(folder)):
            groups = self._class_folders(folder)
        else:
            groups = self._flat_groups(folder, known)
        pictures = self._labelled(folder, groups, classes)
        hint = self.report_left_out(folder)
        if not pictures:
            raise ValueError(f"{folder} holds no images in class folders{hint}")
        return pictures

    def _keep_apart(self, folder: Path, other_splits: Sequence[str]) -> None:
        others = named_folders(folder.parent, other_splits) if folder != self.root else []
        self._off_limits = [other.resolve() for other in others if other != folder]

    def _class_folders(self, folder: Path) -> Iterator[tuple[str, list[str]]]:
        above = (folder.resolve(),)
        for entry in self._entries_to_follow(folder, above):
            if is_folder(entry):
                yield entry.name, list(self.walk(Path(entry), f"{entry.name}/", above))
            elif self._is_image(entry):
                self._others["outside any class folder"] += 1

    def _flat_groups(self, folder: Path, known: set[str]) -> Iterator[tuple[str, list[str]]]:
        file = find_label_file(folder)
        if file is None:
            found = some([entry.name for entry in entries(folder)])
            raise ValueError(
                f"{folder} has no labels: it holds {found}, and no folder of a training class.\n"
                f"Sort it into {folder.name}/<class>/, add {' or '.join(LABEL_FILES)}, or rename "
                f"it to hold out training images instead. {PREPARE_HINT}."
            )
        labels = read_labels(file, known)
        absent = {key for key, class_name in labels.items() if fold(class_name) in known}
        groups: dict[str, list[str]] = {}
        for name in self.walk(folder):
            key = image_key(name)
            if key not in labels:
                raise ValueError(f"{file} has no label for {folder / name}")
            groups.setdefault(labels[key], []).append(name)
            absent.discard(key)
        self.say(f"note: the labels of {folder} come from {file}")
        if absent:
            self.say(
                f"warning: {len(absent):,} of the images that {file} lists are missing, and are "
                f"not scored: {some(sorted(absent))}"
            )
        return iter(sorted(groups.items()))

    def _labelled(
        self, folder: Path, groups: Iterable[tuple[str, list[str]]], classes: Sequence[str]
    ) -> Pictures:
        def samples() -> Iterator[tuple[str, int]]:
            for class_name, names in groups:
                if names:
                    label = self._label(class_name, classes, folder)
                    yield from ((name, label) for name in names)

        return Pictures(folder, samples())

    def _label(self, name: str, classes: Sequence[str], folder: Path) -> int:
        if name in classes:
            return classes.index(name)
        alike = [each for each in classes if fold(each) == fold(name)]
        if not alike:
            raise ValueError(f"{folder} has images of {name!r}, which is no training class")
        if len(alike) > 1:
            options = " or ".join(map(ascii, alike))
            raise ValueError(f"{folder} has images of {name!r}, which could be {options}")
        self.say(f"note: taking {name!a} in {folder} for the training class {alike[0]!a}")
        return classes.index(alike[0])

    def _require_readable(self, pictures: Pictures) -> None:
        """Skipping must leave something. This nearly always ends at the first image."""
        if not (self.skip_bad or pictures.removed):
            return
        for index in range(len(pictures)):
            try:
                load_picture(pictures.path(index))
                return
            except ValueError as error:
                problem = error
        raise ValueError(
            f"no image in {pictures.root} is readable, of {len(pictures):,}: {problem}"
        )


def _walk_order(name: str) -> tuple[list[str], str]:
    """A folder's own files come before those of its subfolders."""
    *folders, file = name.split("/")
    return folders, file
