"""Which images two runs both scored, with the same label and the same content.

A run records each image's name and label in predictions.csv, and one `val_digest` for them all.
For image files, that digest is of the names, the labels and the bytes of a sample of the files.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from vision_recipes import images

from .confusion import Confusion
from .run_files import Prediction, RunFiles, print_note, read_predictions

# Beside the data's place, these decide which of its images are scored.
CHOOSING_FLAGS = ("dataset", "val_fraction", "test_epoch_size")
# These digest the content of images that have no files. The others may digest only the labels.
DIGEST_CONTENT = ("cifar_resnet", "caffe2_port")


class Scored:
    """A run, with its answer for each image. Without predictions.csv it has no answers."""

    def __init__(self, run: RunFiles) -> None:
        self.run, self.digest = run, run.result.get("val_digest")
        self.classes = list(run.result.get("per_class_top1") or ())
        rows = read_answers(run)
        top = os.path.commonpath([row.path for row in rows]) if rows else ""
        self.has_files = bool(top)  # or else its images have only indices
        self.folder = Path(top)  # the deepest one that holds every image
        # By the image's name below that folder, in the order in which they were scored.
        self.answers = {row.path.removeprefix(top).lstrip(os.sep): row for row in rows}
        self.labels = {name: row.label for name, row in self.answers.items()}
        self.confusion = Confusion(rows) if rows else None

    @property
    def ended(self) -> float:
        return (self.run.folder / "predictions.csv").stat().st_mtime

    @cached_property
    def file_times(self) -> dict[str, tuple[float, float]]:
        """When each file that is still there was last written, and last put in its place."""
        times = {}
        for name, row in self.answers.items():
            with suppress(OSError):
                status = Path(row.path).stat()
                times[name] = status.st_mtime, status.st_ctime
        return times

    @cached_property
    def file_digests(self) -> dict[str, str]:
        paths = [Path(row.path) for row in self.answers.values()]
        return dict(zip(self.answers, images.file_digests(paths)))

    def matches_digest(self, folder: Path) -> bool | None:
        """Whether the files in `folder` still give the run's digest. None if it cannot be made."""
        files = [images.File(Path(name).as_posix(), label) for name, label in self.labels.items()]
        can_be_made = (
            self.digest
            and not self.run.scores.get("skipped_pictures")  # which predictions.csv does not name
            and {*self.labels.values()} <= {*self.classes}
            and all(file.path.startswith(f"{file.class_name}/") for file in files)
            and all((folder / file.path).is_file() for file in images.sample(files))
        )
        if not can_be_made:
            return None
        dataset = images.ImageFiles(images.Split(folder, files, self.classes), transform=None)
        return bool(images.dataset_digest(dataset) == self.digest)


def read_answers(run: RunFiles) -> list[Prediction]:
    path = run.folder / "predictions.csv"
    if not (run.has_result and path.exists()):  # or else the file is from an earlier end
        return []
    try:
        rows = list(read_predictions(path))
        if not rows or len(rows) != run.scores.get("val_count", len(rows)):
            raise ValueError(f"{path} has {len(rows):,} rows, not one for each image scored")
    except ValueError as error:  # the scores of result.json still stand
        print_note(str(error))
        return []
    return rows


def have_same_images(ours: Scored, theirs: Scored) -> bool:
    if ours.answers and theirs.answers:
        return ours.labels == theirs.labels and shared_images(ours, theirs) == {*ours.labels}
    if ours.digest and theirs.digest and (ours.has_files or theirs.has_files):
        return bool(ours.digest == theirs.digest)
    return have_same_source(ours, theirs) and choice(ours.run) == choice(theirs.run)


def choice(run: RunFiles) -> list[object]:
    """What tells the images of a run without predictions.csv, beside its digest."""
    return [run.data, run.scores.get("val_count"), *map(run.flags.get, CHOOSING_FLAGS)]


def namesakes(ours: Scored, theirs: Scored) -> set[str]:
    """The images that have the same name and label in both runs, whatever their content."""
    return {name for name, _ in ours.labels.items() & theirs.labels.items()}


def shared_images(ours: Scored, theirs: Scored) -> set[str]:
    """The names of the images that both runs scored."""
    if ours.has_files and theirs.has_files:
        return shared_files(ours, theirs)
    # An index stands for the same image only in the same data set.
    is_same = ours.labels == theirs.labels and have_same_source(ours, theirs)
    return {*ours.labels} if is_same else set()


def have_same_source(ours: Scored, theirs: Scored) -> bool:
    """For images without files, of which each example makes its digest in its own way."""
    one, other = ours.run, theirs.run
    if one.example == other.example:
        if digests_differ(ours, theirs):
            return False
        if ours.digest and theirs.digest and one.example in DIGEST_CONTENT:
            return True
        if one.data != other.data:
            return False
    # Two data sets that are sorted by class may well have the same labels in the same order.
    splits = {(run.flags.get("split", "val"), run.flags.get("test_data")) for run in (one, other)}
    return len(splits) == 1


def digests_differ(ours: Scored, theirs: Scored) -> bool:
    return bool(ours.digest and theirs.digest and ours.digest != theirs.digest)


def shared_files(ours: Scored, theirs: Scored) -> set[str]:
    """The namesakes, less those whose content may have differed between the two runs."""
    names = namesakes(ours, theirs)
    present = [each for each in (ours, theirs) if each.file_times]  # data may move, or be deleted
    matches = check_digests(ours, theirs, present)
    if False in matches:
        return set()
    is_confirmed = all(matches)

    if len(present) == 2 and ours.folder != theirs.folder:  # val/ and test/ may share names
        names = {name for name in names if ours.file_digests[name] == theirs.file_digests[name]}
    if not is_confirmed:
        if len(present) < 2 and ours.folder.name != theirs.folder.name:
            return set()
        if digests_differ(ours, theirs):  # then only a file that is still there can be trusted
            names &= {name for each in present for name in each.file_times}

    # A digest misses the files outside its sample, but their dates tell.
    first, second = sorted([ours, theirs], key=lambda each: each.ended)
    start, end = first.ended, second.ended
    times = first.file_times or second.file_times
    rewritten = {name for name in names if any(start < t <= end for t in times.get(name, ()))}
    is_fresh_copy = is_confirmed and len(rewritten) > len(names) / 2  # the sample would have told
    return names if is_fresh_copy else names - rewritten


def check_digests(ours: Scored, theirs: Scored, present: list[Scored]) -> list[bool | None]:
    """For each run, whether its digest confirms the files, contradicts them, or cannot tell."""
    if ours.digest and ours.digest == theirs.digest:
        return [True, True]
    listings = [
        (each.labels, each.classes, each.run.scores.get("skipped_pictures"))
        for each in (ours, theirs)
    ]
    if digests_differ(ours, theirs) and listings[0] == listings[1]:  # only the bytes are left
        return [False, False]
    if not present:
        return [None, None]
    return [
        each.matches_digest(each.folder if each in present else present[0].folder)
        for each in (ours, theirs)
    ]
