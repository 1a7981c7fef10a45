"""Keep SRC's split, or make one as the examples would. Copies and groups stay on one side."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from vision_recipes import images
from vision_recipes.images import fold

from .flags import Options
from .table import Row, Table, flags, say, sets_of, some, stop
from .words import SUBJECT, matches

ID = "id|uid|no|nr|num|number|name|code|key|idx|file|filename|path"
SUBJECT_HEADING = rf"(.* )?({SUBJECT})( ?({ID}))?|.* (id|uid)|[psv]id"
NEVER_LISTED = ("unreadable: empty", "unreadable: a broken link")  # by the examples
POOL = "--split-value val=train --split-value test=train"
PLACEHOLDER = r"|\d+|un(known|labell?ed)|n ?a|nan|none|null|test"
VAL_FRACTION = 0.2  # the examples' default
FOLDER = "folder"  # as a --group-column: the folder that an image is in


def assign_groups(table: Table, options: Options) -> None:
    """Before any image is read: settle the splits' roles, and which images belong together."""
    _settle_roles(table)
    rows = table.kept()
    columns: dict[str, dict[Row, str]] = defaultdict(dict)
    for sheet in table.sheets:
        for heading, cells in sheet.columns.items():
            columns[heading].update((row, cell) for row, cell in zip(sheet.rows, cells) if cell)
    columns.setdefault(FOLDER, {row: row.name.rpartition("/")[0] for row in rows})
    if options.group_column is None and not table.kept("val"):
        if subjects := [name for name, ids in columns.items() if _are_subjects(name, ids, rows)]:
            choices = flags("group-column", subjects, " or ")
            stop(
                f"a split must be made, and several images share each {some(subjects)}",
                f"Pass {choices} to keep those on one side, or else --group-column none",
            )
    elif options.group_column not in (None, "none"):
        named = [ids for name, ids in columns.items() if fold(name) == fold(options.group_column)]
        if not named:
            raise ValueError(f"--group-column {options.group_column} is none of: {some(columns)}")
        for row, group in (pair for ids in named for pair in ids.items()):
            row.group = fold(group).removesuffix(".0")
    for members in sets_of(rows, lambda row: row.group):
        if len(splits := {row.split for row in members}) > 1:
            stop(
                f"SRC's own split has {members[0].group!r} in {some(sorted(splits), ' and ')}",
                f"Pass --group-column none to keep that split, or make a new one with {POOL}",
            )


def divide(table: Table, labelled: Sequence[Row], fraction: float | None) -> None:
    """`labelled` has the unreadable images too: they count in the examples' hold-out."""
    classes = {row.label for row in table.kept("train")}
    for copies in sets_of(table.kept(), lambda row: row.digest):
        last = max(copies, key=lambda row: ("train", "test", "val").index(row.split))
        for row in copies:
            if row.split != last.split:
                row.left_out = f"a copy: of {last.origin}, which is in {last.split}"
    if gone := classes - {row.label for row in table.kept("train")}:
        cause = f"every training image of {some(sorted(gone))} is also in validation or test"
        stop(cause, f"Mend the split, or make a new one with {POOL}")
    if not any(row.split == "val" for row in labelled):
        _hold_out(labelled, fraction or VAL_FRACTION)
    elif fraction:
        say("note: SRC has its own split, so --val-fraction is not used")
    _leave_out_other_classes(table)
    if len(classes) < 2 or not table.kept("val"):
        cause = "SRC needs readable images of two classes or more, and some to hold out"
        causes = [f"{row.origin} is {row.left_out}" for row in labelled if row.left_out]
        causes.append("check --label-column and --group-column")
        stop(cause, f"Training has {some(sorted(classes))}; {causes[0]}")


def _settle_roles(table: Table) -> None:
    train, val, test = table.kept("train"), table.kept("val"), table.kept("test")
    if not train and val and test:
        cause = "SRC has validation and test images, but no training images"
        stop(cause, "Pass --split-value val=train to train on the first")
    if not train:
        say(f"note: SRC has only {'validation' if val else 'test'} images; dividing those")
        for row in val or test:
            row.split = "train"
    _leave_out_other_classes(table)
    for split, rows in (("val", val), ("test", test)):
        labels = sorted({row.label for row in rows})
        is_hidden = split == "test" and len(labels) == 1 and matches(PLACEHOLDER, labels[0])
        if train and rows and not table.kept(split) and not is_hidden:
            stop(
                f"the {split} images are of {some(labels)}, but the training images are of "
                + some(sorted({row.label for row in train})),
                f"Match them with --label-value OLD=NEW, or pass --split-value {split}=skip, "
                f"or --split-value {split}=none if they are no split",
            )
    if table.kept("test") and not table.kept("val"):
        say("note: the test split becomes val/, so whatever it chooses is chosen on test data")
        for row in table.kept("test"):
            row.split = "val"


def _leave_out_other_classes(table: Table) -> None:
    classes = {row.label for row in table.kept("train")}
    for row in table.kept():
        if row.label not in classes:
            row.left_out = "of a class that training lacks"


def _are_subjects(heading: str, cells: dict[Row, str], rows: Sequence[Row]) -> bool:
    """Whether its ids repeat, and are not just another name for the classes."""
    pairs = [(cells[row], row.label) for row in rows if row in cells]
    ids, labels = {cell for cell, _ in pairs}, {label for _, label in pairs}
    if not 1 < len(ids) < len(pairs) or len(set(pairs)) == len(labels):
        return False
    numbered = sum(matches(rf"(.* )?({SUBJECT}) \d+", cell) for cell in ids)
    return matches(SUBJECT_HEADING, heading) or 2 * numbered > len(ids)


def _hold_out(rows: Sequence[Row], fraction: float) -> None:
    files = {  # the last part decides the side; the others tell apart files of one name
        images.File(f"{row.origin}/{row.base_name}", row.label): row
        for row in rows
        if row.left_out not in NEVER_LISTED
    }
    for file in images.held_out(list(files), fraction):
        files[file].split = "val"
    readable = [row for row in rows if not row.left_out]
    _place_clusters(readable)
    count = sum(row.split == "val" for row in readable)
    say(
        f"note: SRC has no validation split, so {count:,} of {len(readable):,} images are held out "
        f"(--val-fraction {fraction:g} of each class)"
    )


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
    leaders = {row: row for row in rows}

    def leader(row: Row) -> Row:
        while leaders[row] is not row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    copies, groups = sets_of(rows, lambda row: row.digest), sets_of(rows, lambda row: row.group)
    for first, *others in copies + groups:
        for row in others:
            leaders[leader(row)] = leader(first)
    return sets_of(rows, leader)
