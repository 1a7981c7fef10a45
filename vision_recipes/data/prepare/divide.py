"""Keep SRC's split, or hold out validation images in the same way as the examples.

Identical files always end up in the same split, and so do the images of one group.
"""

from collections import Counter
from collections.abc import Sequence

from vision_recipes import images

from .dataset import Dataset, Row, sets_of
from .messages import listed, say, stop
from .names import matches
from .splits import MERGE_SPLITS

# Labels that stand in for the hidden labels of a test set. See names.matches().
PLACEHOLDER = r"|\d+|un(known|labell?ed)|n ?a|nan|none|null|test"
# The examples do not list such files, so these must not affect which images are held out.
NEVER_LISTED = ("unreadable: empty", "unreadable: a broken link")
VAL_FRACTION = 0.2  # the examples' default


def divide(data: Dataset, labelled: Sequence[Row], fraction: float | None) -> None:
    """Remove copies across splits, and hold out a validation split if SRC has none.

    `labelled` includes the unreadable images. The examples count those when they hold out images,
    so they must be counted here to arrive at the same split.
    """
    classes = {row.label for row in data.kept("train")}
    leave_out_leaks(data.kept())
    if gone := classes - {row.label for row in data.kept("train")}:
        cause = f"every training image of {listed(sorted(gone))} is also in validation or test"
        stop(cause, f"Fix the split, or make a new one with {MERGE_SPLITS}")
    if not any(row.split == "val" for row in labelled):
        fraction = fraction or VAL_FRACTION
        hold_out(labelled, fraction)
        say(
            f"note: SRC has no validation split, so {len(data.kept('val')):,} of "
            f"{len(data.kept()):,} images are held out (--val-fraction {fraction:g} of each class)"
        )
    elif fraction:
        say("note: SRC has its own split, so --val-fraction is not used")
    _leave_out_other_classes(data)
    if len(classes) < 2 or not data.kept("val"):
        cause = "SRC needs readable images of two classes or more, and some to hold out"
        causes = [f"{row.origin} is {row.left_out}" for row in labelled if row.left_out]
        causes.append("check --label-column and --group-column")
        stop(cause, f"Training has {listed(sorted(classes))}; {causes[0]}")


def settle_roles(data: Dataset) -> None:
    """Decide which of SRC's splits trains and which validates, before any image is read."""
    train, val, test = data.kept("train"), data.kept("val"), data.kept("test")
    if not train and val and test:
        cause = "SRC has validation and test images, but no training images"
        stop(cause, "Pass --split-value val=train to train on the validation images")
    if not train:
        say(
            f"note: SRC has only {'validation' if val else 'test'} images, so those are split "
            "into train and val"
        )
        for row in val or test:
            row.split = "train"
    _leave_out_other_classes(data)
    for split, rows in (("val", val), ("test", test)):
        labels = sorted({row.label for row in rows})
        is_hidden = split == "test" and len(labels) == 1 and matches(PLACEHOLDER, labels[0])
        if train and rows and not data.kept(split) and not is_hidden:
            stop(
                f"the {split} images are of {listed(labels)}, "
                f"but the training images are of {listed(row.label for row in train)}",
                f"Match them with --label-value OLD=NEW, or pass --split-value {split}=skip, "
                f"or --split-value {split}=none if that name is not a split",
            )
    if data.kept("test") and not data.kept("val"):
        say("note: the test split becomes val/, so the best model will be selected on test data")
        for row in data.kept("test"):
            row.split = "val"


def leave_out_leaks(rows: Sequence[Row]) -> None:
    """Keep identical files in one split only: val if they occur there, and otherwise test."""
    for copies in sets_of(rows, lambda row: row.digest):
        last = max(copies, key=lambda row: ("train", "test", "val").index(row.split))
        for row in copies:
            if row.split != last.split:
                row.left_out = f"a copy: of {last.origin}, which is in {last.split}"


def _leave_out_other_classes(data: Dataset) -> None:
    classes = {row.label for row in data.kept("train")}
    for row in data.kept():
        if row.label not in classes:
            row.left_out = "of a class that training lacks"


def hold_out(rows: Sequence[Row], fraction: float) -> None:
    """Move `fraction` of each class to val, choosing by a hash of each file's name."""
    # Only the last part of the path is hashed. The origin keeps files of the same name distinct.
    files = {
        images.File(f"{row.origin}/{row.base_name}", row.label): row
        for row in rows
        if row.left_out not in NEVER_LISTED
    }
    for file in images.held_out(list(files), fraction):
        files[file].split = "val"
    _place_clusters([row for row in rows if not row.left_out])


def _place_clusters(rows: Sequence[Row]) -> None:
    """Redo the split for clusters, which are sets of images that must stay together.

    Every cluster starts in train, and `wanted` counts the validation images that each class then
    lacks. The first pass visits the clusters in a fixed pseudo-random order, and moves one to val
    if that brings the classes closer to their targets. The second pass gives the smallest clusters
    to classes that still have no validation image. No class loses its last training image.
    """
    clusters = _clusters(rows)
    wanted: Counter[str] = Counter()
    for row in (row for cluster in clusters for row in cluster):
        wanted[row.label] += row.split == "val"
        row.split = "train"
    in_train = Counter(row.label for row in rows if row.split == "train")
    in_val = Counter(row.label for row in rows if row.split == "val")
    clusters.sort(key=lambda rows: min(row.digest[-16:] for row in rows))
    for is_last_resort in (False, True):
        for cluster in sorted(clusters, key=len) if is_last_resort else clusters:
            counts = Counter(row.label for row in cluster)
            gain = sum(abs(wanted[x]) - abs(wanted[x] - count) for x, count in counts.items())
            helps = any(not in_val[x] for x in counts) if is_last_resort else gain > 0
            can_be_spared = all(in_train[x] > count for x, count in counts.items())
            if helps and can_be_spared and cluster[0].split == "train":
                wanted.subtract(counts)
                in_train.subtract(counts)
                in_val.update(counts)
                for row in cluster:
                    row.split = "val"


def _clusters(rows: Sequence[Row]) -> list[list[Row]]:
    """The sets of images that are connected through identical bytes or a shared group."""
    sets = sets_of(rows, lambda row: row.digest) + sets_of(rows, lambda row: row.group)
    if not sets:
        return []
    from scipy.cluster.hierarchy import DisjointSet  # imported late: it takes half a second

    joined = DisjointSet(rows)
    for first, *others in sets:
        for row in others:
            joined.merge(first, row)
    return sets_of(rows, joined.__getitem__)
