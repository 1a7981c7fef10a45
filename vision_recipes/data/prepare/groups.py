"""Which images belong together, as those of one patient do, and so must stay in one split."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from vision_recipes.images import fold

from .dataset import Dataset, Row, sets_of
from .flags import Options
from .folders import Folders
from .messages import flag, listed, stop
from .names import SUBJECT, SUBJECTS, is_subject, matches, words
from .splits import POOL

Ids = Mapping[Row, str]  # each image's group, if it has one
ID = "id|uid|no|nr|num|number|name|code|key|idx|file|filename|path"
SUBJECT_HEADING = rf"(.* )?({SUBJECT})( ?({ID}))?|.* (id|uid)|[psv]id"
# What follows the word in patient07, in patient_3fa9 and in PatientID-A7.
ID_PATTERNS = (r"(\d+)", r"[-_ ]([a-z\d]+)", r"[-_ .]*(?:id|no)?[-_ .]*([a-z]*\d+)")


def assign_groups(data: Dataset, folders: Folders, options: Options) -> None:
    rows, column, pattern = data.kept(), options.group_column, options.group_pattern
    columns: dict[str, dict[Row, str]] = defaultdict(dict)
    for sheet in data.sheets:
        for heading, cells in sheet.columns.items():
            for row, cell in zip(sheet.rows, cells):
                if cell and not row.left_out:
                    columns[heading][row] = fold(cell).removesuffix(".0")
    if column == "none":
        return
    if not (column or pattern):
        return _ask_about_subjects(data, columns)

    ids = _column(column, columns, rows, folders) if column else {row: row.name for row in rows}
    if pattern and not (ids := _search(pattern, ids)):
        raise ValueError(f"--group-pattern {pattern} is not found in {column or 'any path'}")
    _require_no_leak(ids, POOL)
    for row, group in ids.items():
        row.group = group


def _column(name: str, columns: Mapping[str, Ids], rows: Iterable[Row], folders: Folders) -> Ids:
    """A table's column, or else folder1, folder2... for a level, and folder for the innermost."""
    named = [ids for heading, ids in columns.items() if fold(heading) == fold(name)]
    if named:
        return {row: group for ids in named for row, group in ids.items()}
    if not (level := re.fullmatch(r"folder([1-9]\d*)?", name)):
        raise ValueError(f"--group-column {name} is none of: {listed(['folder', *columns])}")
    return {row: folders.group_of(row, int(level[1]) if level[1] else None) for row in rows}


def _ask_about_subjects(data: Dataset, columns: Mapping[str, Ids]) -> None:
    """Stop if images that share a subject are in two splits, or could come to be."""
    subjects = _subject_in_paths(data.kept())
    for heading, ids in columns.items():
        numbered = 2 * sum(map(is_subject, ids.values())) > len(ids)
        if (matches(SUBJECT_HEADING, heading) or numbered) and _cut_across_classes(ids):
            subjects[flag("group-column", heading)] = ids
    broadest_first = sorted(subjects, key=lambda x: [word not in fold(x) for word in SUBJECTS])
    shared = [x for x in broadest_first if len(set(subjects[x].values())) < len(subjects[x])]
    if shared and not data.kept("val"):
        cause = "a split must be made, and several images seem to share a patient or the like"
        stop(cause, f"Pass {' or '.join(shared)} to keep those together, or --group-column none")
    for advice in shared:
        _require_no_leak(subjects[advice], f"{advice} {POOL}")


def _subject_in_paths(rows: Iterable[Row]) -> dict[str, Ids]:
    """The broadest one: in patient7/study1/, each patient numbers the studies afresh."""
    paths = {row: row.name for row in rows}
    used = {word.removesuffix("id") for path in paths.values() for word in words(path)}
    for word in filter(used.__contains__, SUBJECTS):
        found = {word + ending: _search(word + ending, paths) for ending in ID_PATTERNS}
        fitting = [pattern for pattern, ids in found.items() if _cut_across_classes(ids)]
        if fitting:
            best = max(fitting, key=lambda pattern: len(found[pattern]))
            return {flag("group-pattern", best): found[best]}
    return {}


def _search(pattern: str, texts: Mapping[Row, str]) -> Ids:
    """What the pattern's first parentheses match, or else all of it. 007 is 7."""
    try:
        compiled = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"--group-pattern {pattern} is no regular expression: {error}") from None
    found = {row: compiled.search(text) for row, text in texts.items()}
    ids = {row: match[1 if compiled.groups else 0] for row, match in found.items() if match}
    return {row: fold(group).lstrip("0") or "0" for row, group in ids.items() if group}


def _cut_across_classes(ids: Ids) -> bool:
    """Whether some class has several ids. Otherwise they are just other names for the classes."""
    pairs = {(group, row.label) for row, group in ids.items()}
    return len(pairs) > len({label for _, label in pairs})


def _require_no_leak(ids: Ids, advice: str) -> None:
    for first, *others in sets_of(ids, ids.get):
        for row in (row for row in others if row.split != first.split):
            stop(
                f"SRC's own split has {ids[row]!r} in {first.split} and in {row.split}, "
                f"as {first.origin} and {row.origin}",
                f"Pass {advice} to split anew, or --group-column none to keep that split",
            )
