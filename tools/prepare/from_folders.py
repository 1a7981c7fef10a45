"""Class folders, split or not, listed by the examples' own Scanner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from .samples import Findings, Sample, Source, say
from .splits import split_mentioned
from image_folder import PREPARE_HINT, VAL_NAMES, Pictures, Scanner, Walker
from image_folder.labels import find_label_file, fold
from image_folder.splits import named_folders, train_folder
from image_folder.walking import subfolders

OTHER_LAYOUTS = "Nor does SRC hold a CSV that names its images, parquet files or tar shards"


def read_folders(root: Path, findings: Findings) -> Source:
    try:
        top = _unwrapped(root, is_split=False)
        training, others = _split_folders(top)
        scanner = Scanner(top, skip_bad=True, say=_say_notes)
        say(f"reading the class folders in {training}")
        train, classes = scanner.train(training)
        listings = {"train": train}
        for folder in others:
            if "val" in listings:
                say(f"note: left out {folder}, since there is a validation split")
            elif _has_labels(folder, classes):
                listings["val"] = scanner.val(classes, folder)
            else:
                findings.unlabelled += Walker(True, _say_notes).walk(folder, f"{folder.name}/")
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(str(error).replace(PREPARE_HINT, OTHER_LAYOUTS)) from error
    findings.unreadable += [problem.removeprefix("cannot read ") for problem in scanner.skipped]
    samples = (_samples(listing, classes, split, root) for split, listing in listings.items())
    return Source(chain.from_iterable(samples), sum(map(len, listings.values())))


def _unwrapped(folder: Path, is_split: bool = True) -> Path:
    """Unpacking an archive often adds a level: SRC/flowers/, or seg_train/seg_train/."""
    inner = subfolders(folder)
    if len(inner) != 1 or bool(split_mentioned(inner[0])) != is_split:
        return folder
    return folder / inner[0] if subfolders(folder / inner[0]) else folder


def _split_folders(root: Path) -> tuple[Path, list[Path]]:
    """The training folder, and the others in the order in which they would serve as val."""
    mentioned: dict[str | None, list[Path]] = {"train": [], "val": [], "test": [], None: []}
    for name in subfolders(root):
        mentioned[split_mentioned(name)].append(root / name)
    try:
        training = train_folder(root)
    except FileNotFoundError:  # the examples take only plain names, not seg_train or TrainingSet
        if len(mentioned["train"]) != 1:
            raise
        training = mentioned["train"][0]
    if training == root:
        return root, []
    exact = named_folders(root, VAL_NAMES)
    others = sorted(mentioned["val"], key=lambda folder: folder not in exact) + mentioned["test"]
    for name in subfolders(root):
        if root / name not in (training, *others):
            say(f"note: left out {root / name}, which is not the train, val or test folder")
    return _unwrapped(training), [_unwrapped(folder) for folder in others]


def _has_labels(folder: Path, classes: Sequence[str]) -> bool:
    """Kaggle's test images lie in one heap, or in one folder such as test/unknown/."""
    inner = subfolders(folder)
    known = set(map(fold, classes))
    if len(inner) > 1 or any(fold(name) in known for name in inner):
        return True
    return split_mentioned(folder.name) == "val" and find_label_file(folder) is not None


def _samples(listing: Pictures, classes: Sequence[str], split: str, root: Path) -> Iterator[Sample]:
    for index, label in enumerate(listing.labels.tolist()):
        path = listing.path(index)
        origin = path.relative_to(root).as_posix()
        yield Sample(origin, origin, classes[label], split, path)


def _say_notes(line: str) -> None:
    if not line.startswith("skipped:"):  # those are in the summary
        say(line)
