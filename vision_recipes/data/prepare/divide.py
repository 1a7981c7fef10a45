"""Keep SRC's split, or make one as the examples would. Copies and groups stay on one side."""

from collections import Counter
from collections.abc import Sequence

from vision_recipes import images

from .dataset import Dataset, Row, sets_of
from .messages import listed, say, stop
from .names import matches
from .splits import POOL

PLACEHOLDER = r"|\d+|un(known|labell?ed)|n ?a|nan|none|null|test"  # as the words of a label
NEVER_LISTED = ("unreadable: empty", "unreadable: a broken link")  # by the examples
VAL_FRACTION = 0.2  # the examples' default


def divide(data: Dataset, labelled: Sequence[Row], fraction: float | None) -> None:
    """`labelled` has the unreadable images too: they count in the examples' hold-out."""
    classes = {row.label for row in data.kept("train")}
    leave_out_leaks(data.kept())
    if gone := classes - {row.label for row in data.kept("train")}:
        cause = f"every training image of {listed(sorted(gone))} is also in validation or test"
        stop(cause, f"Mend the split, or make a new one with {POOL}")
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
        stop(cause, "Pass --split-value val=train to train on the first")
    if not train:
        say(f"note: SRC has only {'validation' if val else 'test'} images; dividing those")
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
                f"or --split-value {split}=none if they are no split",
            )
    if data.kept("test") and not data.kept("val"):
        say("note: the test split becomes val/, so whatever it chooses is chosen on test data")
        for row in data.kept("test"):
            row.split = "val"


def leave_out_leaks(rows: Sequence[Row]) -> None:
    """Of copies in several splits, only those in validation stay, or else those in test."""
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
    files = {  # the last part decides the side; the others tell apart files of one name
        images.File(f"{row.origin}/{row.base_name}", row.label): row
        for row in rows
        if row.left_out not in NEVER_LISTED
    }
    for file in images.held_out(list(files), fraction):
        files[file].split = "val"
    _place_clusters([row for row in rows if not row.left_out])


def _place_clusters(rows: Sequence[Row]) -> None:
    """Images that must stay together fill, in the order of a hash, what is left of each share."""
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
    """The images that are joined, in any number of steps, by their bytes or their group."""
    sets = sets_of(rows, lambda row: row.digest) + sets_of(rows, lambda row: row.group)
    if not sets:
        return []
    from scipy.cluster.hierarchy import DisjointSet  # which takes half a second

    joined = DisjointSet(rows)
    for first, *others in sets:
        for row in others:
            joined.merge(first, row)
    return sets_of(rows, joined.__getitem__)
