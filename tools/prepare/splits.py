"""The split that SRC gives each image: by a column, a file's name or a folder, in that order."""

from collections import defaultdict
from collections.abc import Iterator

from .flags import Options
from .shared import fold
from .table import Row, Sheet, Table, flag, some, stop
from .words import SPLITS, is_label_heading, matches, split_called, split_in, split_of_file

SPLIT_HEADING = r"(.* )?(split|subset|partition|usage)( .*)?|(data )?set|(k ?)?fold"
TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
UNMARKED = "other"  # in --split-value: any value that is not known, and none at all


def assign_splits(table: Table, options: Options) -> None:
    """Takes the split columns out of the sheets. What it cannot place, check_splits asks about."""
    told = dict(options.split_value)
    in_cells: dict[Row, dict[str, str]] = defaultdict(dict)  # where each split is said
    in_names: dict[Row, set[str]] = defaultdict(set)
    used = False
    for sheet in table.sheets:
        name = told.get(sheet.name) or split_of_file(sheet.name)
        for row in sheet.rows:
            in_names[row].add(told.get(name, name))
        for heading in list(_split_columns(sheet, options)):
            used = True
            for row, cell in zip(sheet.rows, sheet.columns.pop(heading)):
                split = told.get(cell) or _meaning(heading, cell)
                in_cells[row][split] = heading
    if options.split_column not in (None, "none") and not used:
        headings = some(each for sheet in table.sheets for each in sheet.columns)
        raise ValueError(f"--split-column {options.split_column} is none of: {headings}")

    for row in table.kept():
        said = in_cells.get(row, {}).keys() - {"", "none"}
        names = in_names.get(row, set()) - {"", "none"}
        if row.shard:
            names.add(told.get(row.shard) or split_of_file(row.shard))
        # A competition's train.csv and train/ are often divided further. The reverse is a clash.
        held = [each for each in (*sorted(names, reverse=True), row.split) if each in SPLITS[1:]]
        if len(said) > 1 and "not train" in said:
            said.remove("not train")
        if len(said) > 1 or (said == {"train"} and held and not options.split_column):
            choices = (flag("split-column", each) for each in (*in_cells[row].values(), "none"))
            stop(
                f"{row.origin} is in several splits: {some([*sorted(said), *held])}",
                f"Keep one, or choose with {some(choices, ' or ')}",
            )
        others = sorted(names - {"", "train", "none"})
        default = "train" if "train" in names or "" in in_cells.get(row, ()) else ""
        row.split = next(filter(None, (*said, *held, *others, row.split, default)), "")
        row.split = {"not train": "test", "(blank)": ""}.get(row.split, row.split)
        if said == {"(blank)"} and held:
            row.split = held[0]


def check_splits(table: Table, options: Options) -> None:
    """Once labels are known: every labelled image needs a split, if any image has one."""
    told = dict(options.split_value)
    given = {row.split for row in table.kept()}
    default = "" if "train" in given else "train"
    for row in table.kept():
        if row.split not in (*SPLITS, "skip"):
            row.split = told.get(UNMARKED) or row.split or default
        if row.split == "skip":
            row.left_out = "passed over by --split-value"
    if unknown := [row for row in table.kept() if row.split not in SPLITS]:
        values = sorted({row.split or UNMARKED for row in unknown})
        first = unknown[0]
        stop(
            f"{len(unknown):,} labelled images are in no known split ({some(values)}), "
            f"such as {first.origin}",
            f"Say what each means, as with {flag('split-value', f'{values[0]}=train')} "
            f"(or =val, =test, =skip; {UNMARKED} stands for all the rest), or pass "
            "--split-column none if a column is not the split",
        )
    test = {row.label for row in table.kept("test")}
    classes = {row.label for row in table.kept("train")}
    if len(test) == 1 and test < classes and len(table.kept("test")) > 2 and "test" not in told:
        stop(
            f"every test image has the label {min(test)!r}, which may be a placeholder",
            "Pass --split-value test=skip to leave them out, or --split-value test=test if it is true",
        )
    if told.get("test") == "skip":
        for row in table.kept("test"):
            row.left_out = "passed over by --split-value"


def _split_columns(sheet: Sheet, options: Options) -> Iterator[str]:
    not_splits = map(fold, [*(options.label_column or "").split(","), options.group_column or ""])
    taken = set(not_splits)
    for heading, cells in sheet.columns.items():
        if options.split_column:
            if fold(heading) == fold(options.split_column):
                yield heading
        elif not (fold(heading) in taken or is_label_heading(heading)):
            values = set(cells) - {""}
            splits = [split_in(value)[0] for value in values] if len(values) < 9 else [""]
            by_values = (
                all(splits) or {"train", "val"} <= set(splits) or {"train", "test"} <= set(splits)
            )
            beside_labels = len(sheet.columns) > 1 and "train" in map(split_called, values)
            by_name = matches(SPLIT_HEADING, heading) or _flagged_split(heading)
            if values and (by_name or by_values or (beside_labels and len(values) < 4)):
                yield heading


def _flagged_split(heading: str) -> str:
    """The split of a column such as is_valid, whose cells are true or false."""
    split, rest = split_in(heading)
    return split if rest in ("is", "in", "is in") else ""


def _meaning(heading: str, cell: str) -> str:
    """A split, or else the cell itself. "" leaves the image in training, unless more is said."""
    if (split := _flagged_split(heading)) and fold(cell) in TRUTH:
        if TRUTH[fold(cell)]:
            return split
        return "not train" if split == "train" else ""
    return split_called(cell) or cell or "(blank)"
