"""Decide where the labels are: in the folder names, or in a column of some sheet.

Flags decide first. Otherwise a "declared" column is used: one that is named label, class or
category, that its format marks as the labels, or that is alone in a file such as labels.csv.
Failing that, the folders are used, or else the only column there is. Any other table that describes
the images must repeat the labels or clearly be something else, or the user is asked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from vision_recipes.images import fold

from .dataset import SIDECAR_SHEET, Dataset, Row, Sheet
from .flags import Options
from .folders import Folders
from .messages import flag, flags, listed, say, stop
from .names import LABEL_WORDS, SUBJECT, TRUTH, is_label_heading, matches

FOLDERS = "the folders"
LABELS_FILE = rf"(.* )?({'|'.join(LABEL_WORDS)})( (train|val|test)\w*| v| \d+)*"
SUBJECT_ID = rf"(.* )?({SUBJECT}) ?(id|uid|no|number)|patient"  # groups.py asks about these
# Headings that are considered only if there is no other column.
NEVER_LABELS = r"(.* )?(width|height|url|sha \d*|md 5|hash)|exif.*|key"
# Headings of metadata. Such a column is not used as the labels without asking.
SELDOM_LABELS = (
    r".*\b(licen[cs]e|copyright|rights|source|author|photographer|annotator|camera|date|time"
    r"|timestamp|year|caption|text|title|alt|prompt|description|comment|note|size|format|pred\w*)"
    rf"s?\b.*|{SUBJECT}|{NEVER_LABELS}"
)


@dataclass(eq=False)
class Candidate:
    """One thing that could be the labels: the folders, or a column of one sheet."""

    heading: str
    sheet: str
    cells: list[tuple[Row, str]]  # without the empty ones
    declared: bool = False  # whether its name or its format says that it contains the labels

    def __str__(self) -> str:
        return FOLDERS if self.heading == FOLDERS else f"{self.heading!r} of {self.sheet}"


def assign_labels(data: Dataset, folders: Folders, options: Options) -> bool:
    """Set each row's label, and return whether the labels are known to be class names.

    That is so for folder names, and for the names of a Hugging Face ClassLabel column.
    """
    wanted = options.label_column or ""
    if not any(wanted in sheet.columns for sheet in data.sheets):
        wanted = wanted.removeprefix(".")  # as in .cls
    columns = [each for sheet in data.sheets for each in _candidates(sheet, wanted, options)]
    candidates = [each for each in columns if not matches(NEVER_LABELS, each.heading)]
    by_folder = Candidate(FOLDERS, "SRC", list(folders.labels.items()))
    in_folders = [by_folder] if folders.could_be_classes and options.layout != "csv" else []
    is_table_given = bool(options.labels) or options.source.is_file()
    if options.layout == "folders":
        chosen = [by_folder]
    elif wanted:
        chosen = _named(columns, wanted)
    elif not (chosen := [each for each in candidates if each.declared]):
        prefers_folders = in_folders and not (columns and is_table_given)
        chosen = [by_folder] if prefers_folders else _only_column(candidates or columns)
    labels = _merge(chosen)
    is_declared = bool(wanted) or all(each.declared for each in chosen)
    is_clear = is_declared and labels.keys() >= {*data.kept()}
    _require_all_read(data, options, is_clear)

    is_explicit = bool(wanted or is_table_given or options.layout not in (None, "csv"))
    others = [each for each in in_folders + candidates if each not in chosen]
    for heading in dict.fromkeys(fold(each.heading) for each in others):
        same = [each for each in others if fold(each.heading) == heading]
        if labels and _labels_another_split(same, labels, wanted):
            chosen += same
            labels = _merge(same) | labels
    # A sheet that gave no labels must not contradict the chosen ones.
    read = {each.sheet for each in chosen}
    unused = [each for each in columns if each.sheet not in read]
    rivals = [each for each in unused if _is_rival(each, labels, is_declared)]
    if labels and rivals and not is_explicit:
        _ask([chosen[0], *rivals])
    folders.check(labels, as_classes=by_folder in chosen or not chosen)
    if not labels and chosen and chosen[0] is not by_folder:
        stop(f"{chosen[0]} is empty", "Fill it in, or choose with --label-column or --layout")
    if not labels:
        stop(
            f"SRC needs images of two classes or more, but nothing labels {data.kept()[0].origin}",
            "Sort them into class folders, or name a table with --labels. If a class is named "
            "like a "
            "split, pass --split-value NAME=none",
        )

    say(f"labels from {listed(chosen)}")
    for row in data.kept():
        row.label = labels.get(row, "")
        row.left_out = "" if row.label else "no label"
    _require_no_loss(data, chosen, options)
    marked = {(heading, sheet.name) for sheet in data.sheets for heading in sheet.marked}
    return all(each is by_folder or (each.heading, each.sheet) in marked for each in chosen)


def _candidates(sheet: Sheet, wanted: str, options: Options) -> Iterator[Candidate]:
    """The sheet's columns that could be labels. One-hot columns are merged into one."""
    named = {fold(wanted), *map(fold, wanted.split(","))}
    columns = {
        heading: cells
        for heading, cells in sheet.columns.items()
        if fold(heading) in named
        or not (matches(SUBJECT_ID, heading) or fold(heading) == fold(options.group_column or ""))
    }
    declared = list(filter(is_label_heading, columns)) or list(sheet.marked)
    binary = [each for each, cells in columns.items() if {*map(fold, cells)} <= {*TRUTH, ""}]
    one_hot = [each for each in binary if fold(each) in named] if wanted or declared else binary
    if len(one_hot) > 1:
        lines = zip(*(columns.pop(each) for each in one_hot))
        ticked = ([x for x, cell in zip(one_hot, line) if TRUTH.get(fold(cell))] for line in lines)
        columns[",".join(one_hot)] = ["|".join(names) or "None" for names in ticked]
    name = Path(sheet.name.partition(":")[0]).stem  # pet_labels.csv, but not class_weights.csv
    likely = [each for each in columns if not matches(NEVER_LABELS, each)]
    if not declared and len(likely) == 1 and matches(LABELS_FILE, name):
        declared = [each for each in likely if not matches(SELDOM_LABELS, each)]
    for heading, cells in columns.items():
        filled = [(row, cell) for row, cell in zip(sheet.rows, cells) if cell]
        yield Candidate(heading, sheet.name, filled, heading in declared)


def _named(candidates: Sequence[Candidate], wanted: str) -> list[Candidate]:
    """The candidates that --label-column names. An exact match beats one in another case."""
    names = {*map(fold, wanted.split(","))}
    alike = [each for each in candidates if {*map(fold, each.heading.split(","))} <= names]
    if not alike:
        headings = listed(each.heading for each in candidates)
        raise ValueError(f"--label-column {wanted} is not a column in SRC, which has {headings}")
    return [each for each in candidates if each.heading == wanted] or alike


def _only_column(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Choose the only remaining column, when none is declared and the folders are not classes.

    Ask if there are several, or if it looks like captions or metadata, or its values rarely repeat.
    """
    training = [x for x in candidates if any(row.split in ("", "train") for row, _ in x.cells)]
    headings = {fold(each.heading) for each in training or candidates}
    candidates = [each for each in candidates if fold(each.heading) in headings]
    values = [cell for each in candidates for _, cell in each.cells]
    is_prose = sum(cell.count(" ") for cell in values) >= 3 * len(values)
    is_doubtful = any(matches(SELDOM_LABELS, each.heading) for each in candidates)
    repeats = len({*values}) <= len(values) / 2
    if candidates and (is_prose or is_doubtful or len(headings) > 1 or not repeats):
        _ask(candidates)
    return candidates


def _is_rival(column: Candidate, labels: dict[Row, str], are_declared: bool) -> bool:
    """Whether an unused column disagrees with the chosen labels and could be the real ones.

    Metadata is no rival to declared labels. Sidecar files are taken to be captions, unless their
    values repeat as labels do.
    """
    is_metadata = matches(SELDOM_LABELS, column.heading)
    cells = [pair for pair in column.cells if pair[0] in labels or not is_metadata]
    values = {cell for _, cell in cells}
    if column.sheet == SIDECAR_SHEET:
        if are_declared or not 1 < len(values) <= 0.9 * len(cells):
            return False
    elif are_declared and is_metadata:
        return False
    return any(fold(cell) != fold(labels.get(row, "")) for row, cell in cells)


def _labels_another_split(same: Sequence[Candidate], labels: dict[Row, str], wanted: str) -> bool:
    """Whether the candidates in `same`, which share a heading, label images that have no label.

    For example, training images may be in class folders while a table labels the validation images.
    The candidates must agree with the known labels and share a class with them.
    """
    first, cells = same[0], [pair for candidate in same for pair in candidate.cells]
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
    # If the classes are numbers, any column of small numbers overlaps with them by accident.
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


def _merge(candidates: Sequence[Candidate]) -> dict[Row, str]:
    """Combine the candidates into one label for each image. Stop if they disagree."""
    labels: dict[Row, tuple[str, Candidate]] = {}
    for candidate in candidates:
        for row, cell in candidate.cells:
            label, first = labels.setdefault(row, (cell, candidate))
            if label == cell or row.left_out:
                continue
            cause = f"{row.origin} has several labels, {label!r} and {cell!r}, in {first.sheet}"
            if first is candidate:
                stop(cause, "An image can have only one: keep one of its rows")
            if first.heading != candidate.heading:
                _ask([first, candidate])
            choices = flags("ignore", [first.sheet, candidate.sheet], " or ")
            stop(f"{cause} and {candidate.sheet}", f"Pass {choices}, or choose with --labels")
    return {row: label for row, (label, _) in labels.items()}


def _require_all_read(data: Dataset, options: Options, is_clear: bool) -> None:
    """Stop if a file that could not be used may contain labels or a split that are still needed.

    `is_clear` is true if declared or explicitly chosen labels cover every image.
    """
    settled = {"labels"} if is_clear or options.layout else set()
    if settled and (options.layout or options.label_column):
        settled.add("names")
    if settled and any(row.split in ("val", "test") for row in data.rows):
        settled.add("split")
    suffixes = {x: Path(x).suffix for x, content in data.unread.items() if content not in settled}
    if not suffixes:
        return
    # Suggest a pattern such as *.xml for many files, unless it would also match a table in use.
    needed = {"", *(Path(sheet.name).suffix for sheet in data.sheets)}
    many = {*suffixes.values()} - needed if len(suffixes) > 8 else set()
    patterns = [f"*{suffix}" if suffix in many else name for name, suffix in suffixes.items()]
    stop(
        f"{listed(suffixes)} may hold labels or a split, but cannot be matched to the images",
        f"Convert it to a CSV of files and labels, or pass {flags('ignore', patterns)}",
    )


def _require_no_loss(data: Dataset, chosen: Sequence[Candidate], options: Options) -> None:
    """Stop if labelled images may be lost without the user noticing.

    For example, a line without an image together with an image without a line suggests a misspelt
    file name.
    """
    missing = [] if options.layout == "folders" else data.missing()
    unlabelled = [row for row in data.rows if row.left_out == "no label"]
    if len(unlabelled) > 2 * len(missing):  # a competition's test images have no labels anyway
        unlabelled = [row for row in unlabelled if row.split != "test"]
    if missing and (unlabelled or len(missing) > len(data.kept())) and not options.skip_missing:
        beside = f", and {unlabelled[0].origin} has no label" if unlabelled else ""
        stop(
            f"{len(missing):,} of the listed images are missing, such as {missing[0]}{beside}",
            "Fix their names, or pass --skip-missing to continue without them",
        )
    names = {candidate.sheet for candidate in chosen}
    in_tables = {row for sheet in data.sheets if sheet.name in names for row in sheet.rows}
    blank = [row for row in unlabelled if row in in_tables and row.split != "test"]
    if len(blank) > len(data.kept()) and not options.skip_missing:
        stop(
            f"most rows of {chosen[0]} are blank, such as that of {blank[0].origin}",
            "Repeat a merged cell's label in each row, or pass --skip-missing to leave them out",
        )
    for split in ("train", "val"):
        lacking = [row for row in unlabelled if row.split == split]
        if lacking and not data.kept(split) and (split, "skip") not in options.split_value:
            stop(
                f"no {split} image has a label, such as {lacking[0].origin}",
                "Say where the labels are with --labels or --label-column, or pass --split-value "
                f"{split}=skip",
            )


def _ask(candidates: Sequence[Candidate]) -> NoReturn:
    """Stop, and list the candidates with the flag that chooses each."""
    choices = dict.fromkeys(
        "--layout folders" if each.heading == FOLDERS else flag("label-column", each.heading)
        for each in candidates
    )
    shown = (f"{x} (such as {x.cells[0][1][:40]!r})" if x.cells else x for x in candidates)
    stop(f"the labels could be any of {listed(shown)}", f"Choose with {' or '.join(choices)}")
