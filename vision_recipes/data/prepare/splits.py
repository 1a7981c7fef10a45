"""Find the split that SRC gives each image.

A column takes precedence over the name of a table or shard, and that over the image's folder.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from vision_recipes.images import fold

from .dataset import Dataset, Row, Sheet
from .flags import Options
from .folders import Folders
from .messages import flags, listed, stop
from .names import SPLITS, TRUTH, is_label_heading, matches, split_called, split_in, split_of_file

SPLIT_HEADING = r"(.* )?(split|subset|partition|usage)( .*)?|(data )?set|(k ?)?fold"
# The split of an image that has none. In --split-value, it also stands for every unknown split.
OTHER = "other"
IS = ("is", "in", "for")  # as in is_valid
NOT_TRAIN = "not train"  # the split of an image whose is_train column is false
MERGE_SPLITS = "--split-value val=train --split-value test=train"  # discards SRC's own split


def assign_splits(data: Dataset, folders: Folders, options: Options) -> bool:
    """Set each row's split, and return whether any column gave one.

    Split columns are removed from the sheets, so that they cannot be mistaken for labels.
    """
    overrides = {name: split for name, split in options.split_value if name not in SPLITS}
    by_column: dict[Row, dict[str, str]] = defaultdict(dict)  # each row's split, by column
    by_file: dict[Row, dict[str, str]] = defaultdict(dict)  # each row's split, by table name
    for sheet in data.sheets:
        is_list = not sheet.columns and not any(row.shard for row in sheet.rows)
        is_selection = is_list and len(set(sheet.rows)) < len(data.kept())
        for heading in _split_columns(sheet, options):
            for row, cell in zip(sheet.rows, sheet.columns.pop(heading)):
                split = overrides.get(cell) or _meaning(heading, cell)
                if by_column[row].setdefault(heading, split) != split:
                    by_column[row][f"{heading} of {sheet.name}"] = split
        for heading in filter(is_label_heading, sheet.columns):
            for row, label in zip(sheet.rows, sheet.columns[heading]):
                folders.treat_as_class(row, label)
        own = overrides.get(sheet.name) or split_in(sheet.name.rpartition("/")[2])[0]
        of_its_folder = split_of_file(sheet.name)
        for row in sheet.rows:
            if row.shard != sheet.name:
                by_file[row][sheet.name] = own or ("" if row.split else of_its_folder)
        if is_selection and not any(by_file[row][sheet.name] for row in sheet.rows):
            data.unread[sheet.name] = "labels"  # a list such as cats.txt may be a class
    if options.split_column not in (None, "none") and not by_column:
        headings = listed(each for sheet in data.sheets for each in sheet.columns)
        raise ValueError(
            f"--split-column {options.split_column} is not a column in SRC, which has {headings}"
        )

    files_of = Counter(split_of_file(sheet.name) for sheet in data.sheets)
    for shard, members in groupby(data.rows, key=lambda row: row.shard):
        rows, split = list(members), overrides.get(shard) or split_of_file(shard)
        is_divided = len({row.split for row in rows} & {*SPLITS}) > 1  # as train_val.tar may be
        if split and (not is_divided or shard.endswith(".parquet")):
            for row in rows:
                row.split = split
    for row in data.kept():
        lists = {name: split for name, split in by_file[row].items() if split}
        if len(set(lists.values())) > 1 and files_of[max(lists.values(), key=_precedence)] > 1:
            cause = (
                f"{row.origin} is in {listed(lists)}, which may belong to different ways of "
                "splitting the data"
            )
            stop(cause, "Name the files to use with --labels, or the others with --ignore")
        row.split = _one_split(row, by_column[row], [*lists.values(), row.split], options)
    return any(by_column.values())


def _one_split(row: Row, columns: Mapping[str, str], names: Sequence[str], options: Options) -> str:
    """Combine the splits that the columns give a row with those that file and folder names give.

    A column may move an image from train.csv or train/ to validation, since a competition's
    training set is often divided further. Moving a held-out image to training is a conflict.
    """
    named = max(names, key=_precedence)
    said = set(columns.values()) - {""}
    said = said - {OTHER, NOT_TRAIN} or said
    overrules = said == {"train"} and named in ("val", "test") and not options.split_column
    if len(said) > 1 or overrules:
        stop(
            f"{row.origin} is in several splits: {listed(filter(None, [*sorted(said), named]))}",
            f"Keep one, or choose with {flags('split-column', [*columns, 'none'], ' or ')}",
        )
    if not said:
        return named or "train" * bool(columns)
    (split,) = said
    if split in (OTHER, NOT_TRAIN):
        return named if named in ("val", "test") else "test" * (split == NOT_TRAIN)
    return split


def _precedence(split: str) -> int:
    """Which split wins when names disagree: val, then test, an unknown split, and train."""
    return {"": 0, "none": 0, "train": 1, "test": 3, "val": 4}.get(split, 2)


def check_splits(data: Dataset, options: Options, has_column: bool) -> None:
    """Apply --split-value, and stop unless every labelled image is in train, val or test.

    This runs after labelling, so that it does not ask about images that are left out anyway.
    """
    overrides = dict(options.split_value)
    _mark_possible_splits([row for row in data.kept() if row.name and not row.split])
    for row in data.kept():
        meaning = row.split if row.split in SPLITS else overrides.get(row.split, row.split)
        row.split = overrides.get(meaning, meaning)  # holdout=test, and then test=train
    unmarked = OTHER if data.kept("train") else "train"
    for row in data.kept():
        if row.split in ("", "none"):
            row.split = unmarked
        if row.split not in (*SPLITS, "skip"):
            row.split = overrides.get(OTHER, row.split)
        if row.split == "skip":
            row.left_out = "passed over by --split-value"

    if unknown := [row for row in data.kept() if row.split not in SPLITS]:
        values = [value for value, _ in Counter(row.split for row in unknown).most_common()]
        likely = {value: split_in(value)[0] for value in values}
        likely = {value: split if split in SPLITS else "test" for value, split in likely.items()}
        likely |= {x: "train" for x in values if x in (OTHER, "extra")}
        if not data.kept("train") and "train" not in likely.values():
            likely[values[0]] = "train"
        stop(
            f"{len(unknown):,} labelled images are in no known split ({listed(values)}), "
            f"such as {unknown[0].origin}",
            "Say whether each is train, val, test, skip or none, as with "
            + flags("split-value", map("=".join, likely.items()))
            + ("; or pass --split-column none" if has_column else ""),
        )
    labels = [row.label for row in data.kept("test")]
    classes = {row.label for row in data.kept("train")}
    if (
        len(labels) > 2
        and len(set(labels)) == 1
        and labels[0] in classes
        and "test" not in overrides
    ):
        stop(
            f"every test image has the label {labels[0]!r}, which may be a placeholder",
            "Pass --split-value test=skip to leave them out, or --split-value test=test if that "
            "label is real",
        )


def _mark_possible_splits(rows: Sequence[Row]) -> None:
    """Mark names such as final_test/ or test_07.jpg as unknown splits, so that the user is asked.

    This applies only if their images have several classes, which those in test_tube/ do not.
    """
    suspects = defaultdict(list)
    for row in rows:
        *folders, name = row.name.split("/")
        if held := [each for each in folders if split_in(each)[0] in ("val", "test")]:
            suspects[held[0]].append(row)
        elif split_in(name)[0] in ("val", "test"):
            suspects[f"names with {split_in(name)[0]}"].append(row)
    for value, members in suspects.items():
        if len(members) < len(rows) and len({row.label for row in members}) > 1:
            for row in members:
                row.split = value


def _split_columns(sheet: Sheet, options: Options) -> list[str]:
    if options.split_column:
        return [each for each in sheet.columns if fold(each) == fold(options.split_column)]
    taken = {*map(fold, f"{options.label_column or ''},{options.group_column or ''}".split(","))}
    has_labels = options.label_column or options.layout == "folders"
    has_labels = bool(has_labels or any(map(is_label_heading, sheet.columns)))
    return [
        heading
        for heading, cells in sheet.columns.items()
        if fold(heading) not in taken and _is_split_column(heading, set(cells) - {""}, has_labels)
    ]


def _is_split_column(heading: str, values: set[str], beside_labels: bool) -> bool:
    """Whether a column gives the split, judging by its heading and its distinct values.

    `beside_labels` is true if the labels are known to be elsewhere. Weaker evidence is then enough.
    Otherwise, a column of bus, car and train may well be the labels.
    """
    if not values or is_label_heading(heading):
        return len(values) > 1 and all(map(split_called, values))
    split, rest = split_in(heading)
    is_boolean = split and len(values) < 3 and (beside_labels or not rest)
    if is_boolean or (split and rest in IS) or matches(SPLIT_HEADING, heading):
        return True
    splits = {split_in(value)[0] for value in values} if len(values) < 9 else {""}
    if "" not in splits or ("train" in splits and len(splits) > 2):
        return True
    one_is_split = any(split_called(value) or fold(value) in ("tr", "trn") for value in values)
    return beside_labels and len(values) < 4 and one_is_split and "invalid" not in map(fold, values)


def _meaning(heading: str, cell: str) -> str:
    """The split that a cell stands for, or the cell itself if that is unknown.

    A false cell in a column such as is_valid gives "", so that another column can decide.
    """
    split, rest = split_in(heading)
    if not (split and rest in IS and fold(cell) in TRUTH):
        return split_called(cell) or cell or OTHER
    if TRUTH[fold(cell)]:
        return split
    return NOT_TRAIN if split == "train" else ""
