"""Decide where the labels are. It goes ahead on one reading only, and otherwise names them all."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .flags import Options
from .folders import Folders
from .shared import fold
from .splits import TRUTH
from .table import Row, Sheet, Table, flag, say, some, stop
from .words import LABEL_WORDS, SUBJECT, is_label_heading, matches, split_in, words

FOLDERS = "the folders"
NEVER = r"(.* )?(width|height|url|sha \d*|md 5|hash|checksum)|exif.*|key|error message"
DOUBTFUL = (
    r".*\b(licen[cs]e|copyright|rights|source|author|photographer|annotator|camera|date|time"
    r"|timestamp|year|caption|text|prompt|description|comment|notes?|size|format|pred\w*)s?\b.*"
    rf"|({SUBJECT})( id)?"
)


class Offer(NamedTuple):
    """One thing that could be the labels."""

    heading: str
    sheet: str
    cells: list[tuple[Row, str]]
    declared: bool = False  # it calls itself the labels

    @property
    def flag(self) -> str:
        return "--layout folders" if self.heading == FOLDERS else flag("label-column", self.heading)


def assign_labels(table: Table, folders: Folders, options: Options) -> None:
    offers = [offer for sheet in table.sheets for offer in _offers(sheet, options)]
    by_folder = Offer(FOLDERS, "SRC", list(folders.labels.items()))
    usable = folders.could_be_classes and options.layout != "csv"
    if options.layout == "folders":
        chosen = [by_folder]
    else:
        chosen = _named(offers, options) or [offer for offer in offers if offer.declared]
        given = options.labels or options.source.is_file()
        chosen = chosen or _only_reading(offers, by_folder, usable and not (given and offers))
    labels = _merge(chosen)
    declared = all(offer.declared for offer in chosen) or options.label_column or options.layout
    if not (declared and len(labels) == len(table.kept())):
        _require_all_read(table, labels, options)
    if not labels:
        _explain_no_labels(chosen, folders, table)
    others = [offer for offer in offers if offer not in chosen] + [by_folder] * usable
    chosen += _for_other_splits([each for each in others if each not in chosen], labels, options)
    if by_folder in chosen:
        folders.check()
    say(f"labels from {some(_describe(offer) for offer in chosen)}")
    for row in table.kept():
        row.label = labels.get(row, "")
        row.left_out = "" if row.label else "no label"
    _require_no_loss(table, options)


def _offers(sheet: Sheet, options: Options) -> Iterator[Offer]:
    columns = {
        heading: cells
        for heading, cells in sheet.columns.items()
        if heading in _wanted(options)
        or not (matches(NEVER, heading) or heading == options.group_column)
    }
    marked = list(filter(is_label_heading, columns)) or list(sheet.marked)
    binary = [
        each for each, cells in columns.items() if {*map(fold, cells)} <= {*TRUTH, "", "0.0", "1.0"}
    ]
    wanted = [each for each in binary if fold(each) in map(fold, _wanted(options))]
    one_hot = wanted if options.label_column else [] if marked else binary
    if len(one_hot) > 1:
        marks = zip(*(columns.pop(each) for each in one_hot))
        ticked = ([name for name, cell in zip(one_hot, cells) if _is_true(cell)] for cells in marks)
        columns[",".join(one_hot)] = ["|".join(names) or "None" for names in ticked]
    if len(columns) == 1 and LABEL_WORDS & {*words(Path(sheet.name.partition(":")[0]).stem)}:
        marked = marked or [each for each in columns if not matches(DOUBTFUL, each)]
    for heading, cells in columns.items():
        yield Offer(heading, sheet.name, list(zip(sheet.rows, cells)), heading in marked)


def _is_true(cell: str) -> bool:
    return TRUTH.get(fold(cell), cell == "1.0")


def _wanted(options: Options) -> list[str]:
    name = (options.label_column or "").removeprefix(".")
    return [name, *name.split(",")] if name else []


def _named(offers: Sequence[Offer], options: Options) -> list[Offer]:
    wanted = _wanted(options)
    named = [offer for offer in offers if offer.heading in wanted] or [
        offer for offer in offers if {*map(fold, offer.heading.split(","))} <= {*map(fold, wanted)}
    ]
    if wanted and not named:
        headings = some(offer.heading for offer in offers)
        raise ValueError(f"--label-column {wanted[0]} is not a column in SRC, which has {headings}")
    return named


def _only_reading(offers: Sequence[Offer], by_folder: Offer, usable: bool) -> list[Offer]:
    """Where nothing calls itself the labels: the folders, or else the only column there is."""
    columns = _by_heading(offers)
    if usable:
        folder_of = dict(by_folder.cells)
        rivals = []
        for same in columns:
            cells = [
                (x, folder_of[row]) for each in same for row, x in each.cells if row in folder_of
            ]
            cells = [(cell, folder) for cell, folder in cells if cell]
            differs = any(fold(cell) != fold(folder) for cell, folder in cells)
            if differs and 1 < len({cell for cell, _ in cells}) <= 0.9 * len(cells):
                rivals.append(same[0])
        if not rivals:
            return [by_folder]
        _ask([by_folder, *rivals])
    if len(columns) == 1 and not matches(DOUBTFUL, offers[0].heading):
        values = [cell for offer in offers for _, cell in offer.cells if cell]
        is_prose = sum(cell.count(" ") for cell in values) >= 3 * len(values)
        if len(set(values)) <= len(values) / 2 and not is_prose:
            return list(offers)
    if columns:
        _ask([same[0] for same in columns])
    return []


def _for_other_splits(
    offers: Sequence[Offer], labels: dict[Row, str], options: Options
) -> list[Offer]:
    """One split may have its labels in folders, and another in a table. Adds those to `labels`."""
    added = []
    for same in _by_heading(offers):
        cells = [(row, cell) for offer in same for row, cell in offer.cells if cell]
        rest = {row: cell for row, cell in cells if row not in labels and row.split != "skip"}
        agrees = all(fold(labels.get(row, cell)) == fold(cell) for row, cell in cells)
        is_folders = same[0].heading == FOLDERS
        if not rest or not (agrees or is_folders) or matches(DOUBTFUL, same[0].heading):
            continue
        fits = not {*map(fold, rest.values())}.isdisjoint(map(fold, set(labels.values())))
        elsewhere = {row.split for row in rest}.isdisjoint(row.split for row in labels)
        numbers = all(map(str.isdecimal, rest.values())) and not (is_folders or same[0].declared)
        if agrees and fits and elsewhere and not numbers:
            labels |= _merge(
                [each._replace(cells=[x for x in each.cells if x[0] in rest]) for each in same]
            )
            added += same
        elif is_folders:
            stop(
                f"{len(rest):,} images are in no table, but in folders that could be their classes, "
                f"such as {next(iter(rest)).origin}",
                "Pass --layout csv to leave them out, or --layout folders to label all by folder",
            )
        elif options.layout != "folders" or elsewhere:
            if fits or 1 < len(set(rest.values())) <= len(rest) / 2:
                both = ",".join(filter(None, [options.label_column, same[0].heading]))
                stop(
                    f"{_describe(same[0])} could label {len(rest):,} images that have no other label",
                    f"Pass {flag('label-column', both)}, with any other column of labels after a "
                    f"comma, or else {flag('ignore', same[0].sheet)}",
                )
    return added


def _merge(offers: Sequence[Offer]) -> dict[Row, str]:
    labels: dict[Row, str] = {}
    sources: dict[Row, Offer] = {}
    for offer in offers:
        for row, cell in offer.cells:
            if cell and not row.left_out and labels.setdefault(row, cell) != cell:
                first = sources[row]
                cause = f"{row.origin} has two labels, {labels[row]!r} and {cell!r}"
                if first is offer:
                    stop(f"{cause}, in {offer.sheet}", "An image has one label here: keep one")
                if first.heading != offer.heading:
                    _ask([first, offer])
                choices = (flag("ignore", each.sheet) for each in (first, offer))
                stop(
                    f"{cause}, in {first.sheet} and {offer.sheet}", f"Pass {some(choices, ' or ')}"
                )
            if cell:
                sources.setdefault(row, offer)
    return labels


def _require_all_read(table: Table, labels: Collection[Row], options: Options) -> None:
    unread = table.unread
    if options.layout:  # that settles the labels, but not the split
        unread = [name for name in unread if "split" in words(name) or split_in(name)[0]]
    if unread:
        patterns = [f"*{Path(name).suffix}" for name in unread] if len(unread) > 8 else unread
        stop(
            f"{some(unread)} may hold labels or a split, but cannot be matched to the images",
            "Save that as a CSV with the columns file and label, or pass "
            + some((flag("ignore", each) for each in patterns), " "),
        )


def _explain_no_labels(chosen: Sequence[Offer], folders: Folders, table: Table) -> None:
    if chosen and chosen[0].heading != FOLDERS:
        stop(f"{_describe(chosen[0])} is empty", "Fill it in, or pass --label-column or --layout")
    if folders.storage:
        stop(
            f"folders such as {some(sorted(folders.storage))} do not look like classes, "
            "and no table labels their images",
            "Pass --layout folders if they are, --ignore FOLDER, or --labels FILE",
        )
    stop(
        f"SRC needs images of two classes or more, but nothing labels {table.kept()[0].origin}",
        "Sort them into class folders, or name a table with --labels. For a class that has a "
        "split's name, pass --split-value NAME=none",
    )


def _require_no_loss(table: Table, options: Options) -> None:
    """A label without an image, beside an image without a label, may be one image lost."""
    unlabelled = [row for row in table.rows if row.left_out == "no label"]
    missing = table.missing()
    doubtful = sum(row.split != "test" for row in unlabelled) or 0 < len(unlabelled) <= 2 * len(
        missing
    )
    if missing and (doubtful or len(missing) > len(table.kept())) and not options.skip_missing:
        beside = f", and {unlabelled[0].origin} has no label" if unlabelled else ""
        stop(
            f"{len(missing):,} of the listed images are missing, such as {missing[0]}{beside}",
            "Mend their names, or pass --skip-missing to go on without them",
        )
    lacking = [row for row in unlabelled if row.split == "val"]
    if lacking and not table.kept("val") and ("val", "skip") not in options.split_value:
        stop(
            f"no validation image has a label, such as {lacking[0].origin}",
            "Name their table with --labels, or pass --split-value val=skip to hold out others",
        )


def _by_heading(offers: Sequence[Offer]) -> list[list[Offer]]:
    groups = defaultdict(list)
    for offer in offers:
        groups[fold(offer.heading)].append(offer)
    return list(groups.values())


def _describe(offer: Offer) -> str:
    return FOLDERS if offer.heading == FOLDERS else f"{offer.heading!r} of {offer.sheet}"


def _ask(offers: Sequence[Offer]) -> None:
    stop(
        f"the labels could be {some(map(_describe, offers), ' or ')}",
        f"Say so with {some((offer.flag for offer in offers), ' or ')}",
    )
