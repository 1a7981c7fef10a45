"""The split that SRC gives each image: by a column, a file's name or a folder, in that order."""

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
OTHER = "other"  # an image's split if it has none; in --split-value, also any unknown one
IS = ("is", "in", "for")  # as in is_valid
NOT_TRAIN = "not train"  # what a false is_train says
POOL = "--split-value val=train --split-value test=train"  # undoes SRC's own split


def assign_splits(data: Dataset, folders: Folders, options: Options) -> bool:
    """Takes any split columns out of the sheets, and gives whether there were some."""
    told = {name: split for name, split in options.split_value if name not in SPLITS}
    by_column: dict[Row, dict[str, str]] = defaultdict(dict)  # the split by heading
    by_file: dict[Row, dict[str, str]] = defaultdict(dict)  # and by the file's name
    for sheet in data.sheets:
        is_list = not sheet.columns and not any(row.shard for row in sheet.rows)
        is_selection = is_list and len(set(sheet.rows)) < len(data.kept())
        for heading in _split_columns(sheet, options):
            for row, cell in zip(sheet.rows, sheet.columns.pop(heading)):
                split = told.get(cell) or _meaning(heading, cell)
                if by_column[row].setdefault(heading, split) != split:
                    by_column[row][f"{heading} of {sheet.name}"] = split
        for heading in filter(is_label_heading, sheet.columns):
            for row, label in zip(sheet.rows, sheet.columns[heading]):
                folders.take_for_a_class(row, label)
        own = told.get(sheet.name) or split_in(sheet.name.rpartition("/")[2])[0]
        of_its_folder = split_of_file(sheet.name)
        for row in sheet.rows:
            if row.shard != sheet.name:
                by_file[row][sheet.name] = own or ("" if row.split else of_its_folder)
        if is_selection and not any(by_file[row][sheet.name] for row in sheet.rows):
            data.unread[sheet.name] = "labels"  # as cats.txt may be
    if options.split_column not in (None, "none") and not by_column:
        headings = listed(each for sheet in data.sheets for each in sheet.columns)
        raise ValueError(f"--split-column {options.split_column} is none of: {headings}")

    files_of = Counter(split_of_file(sheet.name) for sheet in data.sheets)
    for shard, members in groupby(data.rows, key=lambda row: row.shard):
        rows, split = list(members), told.get(shard) or split_of_file(shard)
        is_divided = len({row.split for row in rows} & {*SPLITS}) > 1  # as train_val.tar may be
        if split and (not is_divided or shard.endswith(".parquet")):
            for row in rows:
                row.split = split
    for row in data.kept():
        lists = {name: split for name, split in by_file[row].items() if split}
        if len(set(lists.values())) > 1 and files_of[max(lists.values(), key=_rank)] > 1:
            cause = f"{row.origin} is in {listed(lists)}, which may be several ways to split"
            stop(cause, "Name the files of one with --labels, or the others with --ignore")
        row.split = _one_split(row, by_column[row], [*lists.values(), row.split], options)
    return any(by_column.values())


def _one_split(row: Row, columns: Mapping[str, str], names: Sequence[str], options: Options) -> str:
    """A competition's train.csv or train/ is often divided further. The reverse is a clash."""
    named = max(names, key=_rank)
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


def _rank(split: str) -> int:
    return {"": 0, "none": 0, "train": 1, "test": 3, "val": 4}.get(split, 2)


def check_splits(data: Dataset, options: Options, has_column: bool) -> None:
    """Once labels are known: every labelled image needs a split, if any image has one."""
    told = dict(options.split_value)
    _suspect_names([row for row in data.kept() if row.name and not row.split])
    for row in data.kept():
        meaning = row.split if row.split in SPLITS else told.get(row.split, row.split)
        row.split = told.get(meaning, meaning)  # holdout=test, and then test=train
    unmarked = OTHER if data.kept("train") else "train"
    for row in data.kept():
        if row.split in ("", "none"):
            row.split = unmarked
        if row.split not in (*SPLITS, "skip"):
            row.split = told.get(OTHER, row.split)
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
    if len(labels) > 2 and len(set(labels)) == 1 and labels[0] in classes and "test" not in told:
        stop(
            f"every test image has the label {labels[0]!r}, which may be a placeholder",
            "Pass --split-value test=skip to leave them out, or --split-value test=test if true",
        )


def _suspect_names(rows: Sequence[Row]) -> None:
    """final_test/ and test_07.jpg may be a split if, unlike test_tube/, they mix classes."""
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
        if fold(heading) not in taken and _says_split(heading, set(cells) - {""}, has_labels)
    ]


def _says_split(heading: str, values: set[str], beside_labels: bool) -> bool:
    """Unless the labels are elsewhere, a column of bus, car and train may be the labels."""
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
    """A split, or else the cell itself. A false is_valid gives "", which others may refine."""
    split, rest = split_in(heading)
    if not (split and rest in IS and fold(cell) in TRUTH):
        return split_called(cell) or cell or OTHER
    if TRUTH[fold(cell)]:
        return split
    return NOT_TRAIN if split == "train" else ""
