"""Decide where the labels are. It goes ahead on one reading only, and otherwise names them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from vision_recipes.images import fold

from .flags import Options
from .folders import Folders
from .table import Row, Sheet, Table, flag, flags, say, some, stop
from .words import LABEL_WORDS, SUBJECT, TRUTH, is_label_heading, matches

FOLDERS = "the folders"
LABELS_FILE = rf"(.* )?({'|'.join(LABEL_WORDS)})( (train|val|test)\w*| v| \d+)*"
NEVER_LABELS = rf"(.* )?(width|height|url|sha \d*|md 5|hash|({SUBJECT}) id)|exif.*|key"
SELDOM_LABELS = (
    r".*\b(licen[cs]e|copyright|rights|source|author|photographer|annotator|camera|date|time"
    r"|timestamp|year|caption|text|title|alt|prompt|description|comment|note|size|format|pred\w*)s?\b.*"
    rf"|{SUBJECT}"
)


@dataclass(eq=False)
class Offer:
    """One thing that could be the labels: the folders, or a column of one sheet."""

    heading: str
    sheet: str
    cells: list[tuple[Row, str]]  # without the empty ones
    declared: bool = False  # it calls itself the labels

    def __str__(self) -> str:
        return FOLDERS if self.heading == FOLDERS else f"{self.heading!r} of {self.sheet}"


def assign_labels(table: Table, folders: Folders, options: Options) -> bool:
    """Gives whether the labels are the names of classes: folders, or a ClassLabel's names."""
    wanted = (options.label_column or "").removeprefix(".")
    offers = [each for sheet in table.sheets for each in _offers(sheet, wanted, options)]
    by_folder = Offer(FOLDERS, "SRC", list(folders.labels.items()))
    in_folders = [by_folder] if folders.could_be_classes and options.layout != "csv" else []
    if options.layout == "folders":
        chosen = [by_folder]
    elif wanted:
        chosen = _named(offers, wanted)
    elif not (chosen := [offer for offer in offers if offer.declared]):
        table_was_given = offers and (options.labels or options.source.is_file())
        chosen = _only_reading(offers, None if table_was_given or not in_folders else by_folder)
    labels = _merge(chosen)

    is_certain = all(offer.declared or wanted for offer in chosen) and labels.keys() >= {
        *table.kept()
    }
    _require_all_read(table, splits_only=is_certain or bool(options.layout))
    for same in _by_heading([each for each in in_folders + offers if each not in chosen]):
        if labels and _labels_another_split(same, labels, wanted):
            chosen += same
            labels = _merge(same) | labels
    folders.check(labels, as_classes=by_folder in chosen or not chosen)
    if not labels:
        _explain_no_labels(chosen, table)

    say(f"labels from {some(chosen)}")
    for row in table.kept():
        row.label = labels.get(row, "")
        row.left_out = "" if row.label else "no label"
    _require_no_loss(table, chosen, options)
    marked = {(heading, sheet.name) for sheet in table.sheets for heading in sheet.marked}
    return all(each is by_folder or (each.heading, each.sheet) in marked for each in chosen)


def _offers(sheet: Sheet, wanted: str, options: Options) -> Iterator[Offer]:
    named = {fold(wanted), *map(fold, wanted.split(","))}
    columns = {
        heading: cells
        for heading, cells in sheet.columns.items()
        if fold(heading) in named
        or not (matches(NEVER_LABELS, heading) or heading == options.group_column)
    }
    declared = list(filter(is_label_heading, columns)) or list(sheet.marked)
    binary = [each for each, cells in columns.items() if {*map(fold, cells)} <= {*TRUTH, ""}]
    one_hot = [each for each in binary if fold(each) in named] if wanted or declared else binary
    if len(one_hot) > 1:
        lines = zip(*(columns.pop(each) for each in one_hot))
        ticked = ([x for x, cell in zip(one_hot, line) if TRUTH.get(fold(cell))] for line in lines)
        columns[",".join(one_hot)] = ["|".join(names) or "None" for names in ticked]
    name = Path(sheet.name.partition(":")[0]).stem  # pet_labels.csv, but not class_weights.csv
    if not declared and len(columns) == 1 and matches(LABELS_FILE, name):
        declared = [each for each in columns if not matches(SELDOM_LABELS, each)]
    for heading, cells in columns.items():
        filled = [(row, cell) for row, cell in zip(sheet.rows, cells) if cell]
        yield Offer(heading, sheet.name, filled, heading in declared)


def _named(offers: Sequence[Offer], wanted: str) -> list[Offer]:
    names = {*map(fold, wanted.split(","))}
    alike = [offer for offer in offers if {*map(fold, offer.heading.split(","))} <= names]
    if not alike:
        headings = some(offer.heading for offer in offers)
        raise ValueError(f"--label-column {wanted} is not a column in SRC, which has {headings}")
    return [offer for offer in offers if offer.heading == wanted] or alike


def _only_reading(offers: Sequence[Offer], by_folder: Offer | None) -> list[Offer]:
    """Where nothing calls itself the labels: the folders, or else the only column there is."""
    columns = _by_heading(offers)
    if by_folder:
        folder_of = dict(by_folder.cells)
        if rivals := [same[0] for same in columns if _rivals_the_folders(same, folder_of)]:
            _ask([by_folder, *rivals])
        return [by_folder]
    in_training = [
        same
        for same in columns
        if any(row.split in ("", "train") for offer in same for row, _ in offer.cells)
    ]
    columns = in_training or columns
    if len(columns) == 1 and not matches(SELDOM_LABELS, columns[0][0].heading):
        values = [cell for offer in columns[0] for _, cell in offer.cells]
        is_prose = sum(cell.count(" ") for cell in values) >= 3 * len(values)
        if len(set(values)) <= len(values) / 2 and not is_prose:
            return columns[0]
    if columns:
        _ask([same[0] for same in columns])
    return []


def _rivals_the_folders(same: Sequence[Offer], folder_of: dict[Row, str]) -> bool:
    """Whether a column's values repeat, as labels do, and are not the folders' names."""
    pairs = [(x, folder_of[row]) for offer in same for row, x in offer.cells if row in folder_of]
    differs = any(fold(cell) != fold(folder) for cell, folder in pairs)
    return differs and 1 < len({cell for cell, _ in pairs}) <= 0.9 * len(pairs)


def _labels_another_split(same: Sequence[Offer], labels: dict[Row, str], wanted: str) -> bool:
    """One split may have its labels in folders, and another in a table."""
    first, cells = same[0], [pair for offer in same for pair in offer.cells]
    rest = {row: cell for row, cell in cells if row not in labels and row.split != "skip"}
    if not rest or matches(SELDOM_LABELS, first.heading):
        return False
    agrees = all(fold(labels.get(row, cell)) == fold(cell) for row, cell in cells)
    fits = not {*map(fold, rest.values())}.isdisjoint(map(fold, set(labels.values())))
    elsewhere = {row.split for row in rest}.isdisjoint(row.split for row in labels)
    if first.heading == FOLDERS and not (agrees and fits and elsewhere):
        stop(
            f"{len(rest):,} images are in no table, but in folders that could be their classes, "
            f"such as {next(iter(rest)).origin}",
            "Pass --layout csv to leave them out, or --layout folders to label all by folder",
        )
    # Any column of small numbers fits classes that are numbers.
    is_sure = first.heading == FOLDERS or first.declared or not "".join(rest.values()).isdecimal()
    if agrees and fits and is_sure:
        return True
    if agrees and (fits or 1 < len(set(rest.values())) <= len(rest) / 2):
        both = ",".join(filter(None, [wanted, first.heading]))
        stop(
            f"{first} could label {len(rest):,} images that have no other label",
            f"Pass {flag('label-column', both)}, or else {flag('ignore', first.sheet)}",
        )
    return False


def _merge(offers: Sequence[Offer]) -> dict[Row, str]:
    labels: dict[Row, tuple[str, Offer]] = {}
    for offer in offers:
        for row, cell in offer.cells:
            label, first = labels.setdefault(row, (cell, offer))
            if label == cell or row.left_out:
                continue
            cause = f"{row.origin} has several labels, {label!r} and {cell!r}, in {first.sheet}"
            if first is offer:
                stop(cause, "An image can have only one: keep one of its rows")
            if first.heading != offer.heading:
                _ask([first, offer])
            choices = flags("ignore", [first.sheet, offer.sheet], " or ")
            stop(f"{cause} and {offer.sheet}", f"Pass {choices}, or choose with --labels")
    return {row: label for row, (label, _) in labels.items()}


def _require_all_read(table: Table, splits_only: bool) -> None:
    has_split = any(row.split in ("val", "test") for row in table.rows)
    unread = [
        name
        for name, content in table.unread.items()
        if not splits_only or (content == "split" and not has_split)
    ]
    if unread:
        patterns = [f"*{Path(name).suffix}" for name in unread] if len(unread) > 8 else unread
        stop(
            f"{some(unread)} may hold labels or a split, but cannot be matched to the images",
            f"Save that as a CSV with a column of file names, or pass {flags('ignore', patterns)}",
        )


def _explain_no_labels(chosen: Sequence[Offer], table: Table) -> NoReturn:
    if chosen and chosen[0].heading != FOLDERS:
        stop(f"{chosen[0]} is empty", "Fill it in, or choose with --label-column or --layout")
    stop(
        f"SRC needs images of two classes or more, but nothing labels {table.kept()[0].origin}",
        "Sort them into class folders, or name a table with --labels. For a class that has a "
        "split's name, pass --split-value NAME=none",
    )


def _require_no_loss(table: Table, chosen: Sequence[Offer], options: Options) -> None:
    """A label without an image, beside an image without a label, may be one image lost."""
    missing = table.missing()
    unlabelled = [row for row in table.rows if row.left_out == "no label"]
    if len(unlabelled) > 2 * len(missing):  # a competition's test images have no labels anyway
        unlabelled = [row for row in unlabelled if row.split != "test"]
    if missing and (unlabelled or len(missing) > len(table.kept())) and not options.skip_missing:
        beside = f", and {unlabelled[0].origin} has no label" if unlabelled else ""
        stop(
            f"{len(missing):,} of the listed images are missing, such as {missing[0]}{beside}",
            "Mend their names, or pass --skip-missing to go on without them",
        )
    names = {offer.sheet for offer in chosen}
    listed = {row for sheet in table.sheets if sheet.name in names for row in sheet.rows}
    blank = [row for row in unlabelled if row in listed and row.split != "test"]
    if len(blank) > len(table.kept()) and not options.skip_missing:
        stop(
            f"most rows of {chosen[0]} are blank, such as that of {blank[0].origin}",
            "Repeat a merged cell's label in each row, or pass --skip-missing to leave them out",
        )
    for split in ("train", "val"):
        lacking = [row for row in unlabelled if row.split == split]
        if lacking and not table.kept(split) and (split, "skip") not in options.split_value:
            stop(
                f"no {split} image has a label, such as {lacking[0].origin}",
                f"Name them with --labels or --label-column, or pass --split-value {split}=skip",
            )


def _by_heading(offers: Sequence[Offer]) -> list[list[Offer]]:
    groups = defaultdict(list)
    for offer in offers:
        groups[fold(offer.heading)].append(offer)
    return list(groups.values())


def _ask(offers: Sequence[Offer]) -> NoReturn:
    choices = [
        "--layout folders" if offer.heading == FOLDERS else flag("label-column", offer.heading)
        for offer in offers
    ]
    shown = (f"{x} (such as {x.cells[0][1][:40]!r})" if x.cells else x for x in offers)
    stop(f"the labels could be {some(shown, ' or ')}", f"Say so with {some(choices, ' or ')}")
