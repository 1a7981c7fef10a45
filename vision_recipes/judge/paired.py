"""Which runs were scored on the same images, and whether two of them differ by more than noise."""

from __future__ import annotations

import filecmp
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .confusion import Confusion
from .intervals import Interval
from .run_files import RunFiles, read_predictions

# Beside the data's place, these decide which of its images are scored.
CHOOSING_FLAGS = ("dataset", "val_fraction", "test_epoch_size")
SAMPLE = 16  # files whose bytes are compared, if two folders hold the same names


class Answers(NamedTuple):
    """A run's predictions.csv, in the order of the images' names."""

    folder: Path | None  # the deepest one that holds every image; None if they have only indices
    images: list[tuple[str, str]]  # each one's name below that folder, and its label
    is_right: list[bool]
    balanced_interval: Interval


def read_answers(run: RunFiles) -> Answers | None:
    path = run.folder / "predictions.csv"
    if not (run.finished and path.exists()):  # an unfinished run's file is from an earlier end
        return None
    try:
        rows = sorted(read_predictions(path))
        if not rows or len(rows) != run.scores.get("val_count", len(rows)):
            raise ValueError(f"{path} has {len(rows):,} rows, not one for each image scored")
    except ValueError as error:  # the scores of result.json still stand
        print(f"note: {error}", file=sys.stderr)
        return None
    folder = os.path.commonpath([row.path for row in rows])
    return Answers(
        Path(folder) if folder else None,
        images=[(row.path.removeprefix(folder).lstrip(os.sep), row.label) for row in rows],
        is_right=[row.prediction == row.label for row in rows],
        balanced_interval=Confusion(rows).balanced_interval(),
    )


class Scored:
    """A run, with what it recorded of each image."""

    def __init__(self, run: RunFiles) -> None:
        self.run, self.answers = run, read_answers(run)

    def has_same_images(self, other: Scored) -> bool:
        ours, theirs = self.answers, other.answers
        if ours is None or theirs is None:
            return self._choice() == other._choice()
        if ours.images != theirs.images:
            return False
        if ours.folder and theirs.folder:
            return is_same_folder(ours.folder, theirs.folder, [name for name, _ in ours.images])
        # Two databases that are sorted by class may well have the same labels in the same order.
        return self.run.flags.get("test_data") == other.run.flags.get("test_data")

    def _choice(self) -> list[object]:
        """All that tells the images of a run without predictions.csv."""
        flags, count = self.run.flags, self.run.scores.get("val_count")
        return [self.run.data, flags.get("split", "val"), count, *map(flags.get, CHOOSING_FLAGS)]


def is_same_folder(ours: Path, theirs: Path, names: Sequence[str]) -> bool:
    """val/ and test/ may hold the same names, and a folder may have been moved or copied."""
    if ours == theirs:
        return True
    sample = names[:: len(names) // SAMPLE + 1]
    _, different, missing = filecmp.cmpfiles(ours, theirs, sample, shallow=False)
    return not different and (not missing or ours.name == theirs.name)


class Difference(NamedTuple):
    wins: int  # images that only the first run got right
    losses: int  # images that only the second got right
    p_value: float


def mcnemar(first: Answers, second: Answers) -> Difference:
    """McNemar's exact test: if the runs were equally good, each disagreement is a coin toss."""
    from scipy.stats import binomtest  # not until it is needed: it takes a second

    outcomes = list(zip(first.is_right, second.is_right))
    wins, losses = outcomes.count((True, False)), outcomes.count((False, True))
    p_value = binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    return Difference(wins, losses, p_value)
