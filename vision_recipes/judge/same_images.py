"""Decide which images two runs were both scored on, so that their scores can be compared.

An image is the same in two runs if it has the same name, label and content. Names are relative to
the data folder, so the data may have been moved or copied. Names and labels are in each run's
predictions.csv. For the content there are three kinds of evidence, which `shared_files` combines:

1. Each run's `val_digest` is a hash of all names and labels, and of the bytes of about 32 sample
   files. If the two digests differ, each is recomputed from the files, to confirm that only the
   list of images changed.
2. If the runs read two different folders that both still exist, every file's bytes are compared.
3. A file that was modified between the ends of the two runs is left out. Timestamps are the only
   evidence for a file outside the sample, and for an older run without a digest. So run folders
   should be copied with their timestamps, as `cp -a` and `rsync -a` do.

Images without files, such as CIFAR-10's, must have the same labels in the same order, and within
one example the same digest. A run without predictions is matched by its digest and its data flags.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from vision_recipes import images

from .confusion import Confusion
from .run_files import Prediction, RunFiles, print_note, read_predictions

# Together with the data's path, these flags decide which images are scored.
SELECTION_FLAGS = ("dataset", "val_fraction", "test_epoch_size")
# For images without files, these examples hash the pixels. The others may hash only the labels.
EXAMPLES_THAT_HASH_PIXELS = ("cifar_resnet", "caffe2_port")


class Scored:
    """A run, with its answer for each image. Without predictions.csv it has no answers."""

    def __init__(self, run: RunFiles) -> None:
        self.run, self.digest = run, run.result.get("val_digest")
        self.classes = list(run.result.get("per_class_top1") or ())
        rows = read_answers(run)
        top = os.path.commonpath([row.path for row in rows]) if rows else ""
        self.has_files = bool(top)  # otherwise its images are identified by index
        self.folder = Path(top)  # the deepest folder that contains every image
        # Keyed by the image's path relative to that folder, in the order of scoring.
        self.answers = {row.path.removeprefix(top).lstrip(os.sep): row for row in rows}
        self.labels = {name: row.label for name, row in self.answers.items()}
        self.confusion = Confusion(rows) if rows else None

    @property
    def end_time(self) -> float:
        return (self.run.folder / "predictions.csv").stat().st_mtime

    @cached_property
    def file_times(self) -> dict[str, tuple[float, float]]:
        """For each file that still exists, when it was last written and last moved or replaced."""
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
        """Whether the files in `folder` still give the run's digest, or None if unknown."""
        files = [images.File(Path(name).as_posix(), label) for name, label in self.labels.items()]
        can_recompute = (
            self.digest
            and not self.run.scores.get("skipped_pictures")  # predictions.csv omits those files
            and {*self.labels.values()} <= {*self.classes}
            and all(file.path.startswith(f"{file.class_name}/") for file in files)
            and all((folder / file.path).is_file() for file in images.sample(files))
        )
        if not can_recompute:
            return None
        dataset = images.ImageFiles(images.Split(folder, files, self.classes), transform=None)
        return bool(images.dataset_digest(dataset) == self.digest)


def read_answers(run: RunFiles) -> list[Prediction]:
    path = run.folder / "predictions.csv"
    # Without an up-to-date result, the file is from before the run was resumed.
    if run.is_custom_task or not (run.has_result and path.exists()):
        return []
    try:
        rows = list(read_predictions(path))
        if not rows or len(rows) != run.scores.get("val_count", len(rows)):
            raise ValueError(f"{path} has {len(rows):,} rows, not one for each image scored")
    except ValueError as error:  # the scores in result.json are still valid
        print_note(str(error))
        return []
    return rows


def have_same_images(ours: Scored, theirs: Scored) -> bool:
    if ours.answers and theirs.answers:
        return ours.labels == theirs.labels and shared_images(ours, theirs) == {*ours.labels}
    if ours.digest and theirs.digest and (ours.has_files or theirs.has_files):
        return bool(ours.digest == theirs.digest)
    return have_same_source(ours, theirs) and selection(ours.run) == selection(theirs.run)


def selection(run: RunFiles) -> list[object]:
    """Besides its digest, what identifies the images of a run that has no predictions."""
    return [run.data, run.scores.get("val_count"), *map(run.flags.get, SELECTION_FLAGS)]


def same_name_and_label(ours: Scored, theirs: Scored) -> set[str]:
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
    """Whether two runs read the same data set, judged without the image files.

    Each example computes the digest of such data in its own way, so digests are compared only
    between runs of one example.
    """
    one, other = ours.run, theirs.run
    if one.example == other.example:
        if digests_differ(ours, theirs):
            return False
        if ours.digest and theirs.digest and one.example in EXAMPLES_THAT_HASH_PIXELS:
            return True
        if one.data != other.data:
            return False
    # Two data sets that are sorted by class may well have the same labels in the same order.
    splits = {(run.flags.get("split", "val"), run.flags.get("test_data")) for run in (one, other)}
    return len(splits) == 1


def digests_differ(ours: Scored, theirs: Scored) -> bool:
    return bool(ours.digest and theirs.digest and ours.digest != theirs.digest)


def shared_files(ours: Scored, theirs: Scored) -> set[str]:
    """The images with the same name and label, except those whose content may have changed."""
    names = same_name_and_label(ours, theirs)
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
        if digests_differ(ours, theirs):  # trust only files whose timestamps can still be read
            names &= {name for each in present for name in each.file_times}

    # A digest does not cover the files outside its sample, so check the timestamps too.
    first, second = sorted([ours, theirs], key=lambda each: each.end_time)
    start, end = first.end_time, second.end_time
    times = first.file_times or second.file_times
    rewritten = {name for name in names if any(start < t <= end for t in times.get(name, ()))}
    # If most files are new and the digests still match, the same data was just copied again.
    # A real change to so many files would have shown in the sample.
    is_fresh_copy = is_confirmed and len(rewritten) > len(names) / 2
    return names if is_fresh_copy else names - rewritten


def check_digests(ours: Scored, theirs: Scored, present: list[Scored]) -> list[bool | None]:
    """For each run, whether its digest matches the files (True), does not, or is unknown (None)."""
    if ours.digest and ours.digest == theirs.digest:
        return [True, True]
    listings = [
        (each.labels, each.classes, each.run.scores.get("skipped_pictures"))
        for each in (ours, theirs)
    ]
    if digests_differ(ours, theirs) and listings[0] == listings[1]:  # so the bytes differ
        return [False, False]
    if not present:
        return [None, None]
    return [
        each.matches_digest(each.folder if each in present else present[0].folder)
        for each in (ours, theirs)
    ]
