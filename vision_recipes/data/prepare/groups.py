"""Find groups: images of one subject, such as a patient, that must stay in the same split.

A model that has trained on one slice of a patient's scan will recognise the next, so splitting a
group inflates the score. Groups are made only by --group-column or --group-pattern. Without those
flags, this module looks for subject ids in columns and paths, and asks if it finds any.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from vision_recipes.images import fold

from .dataset import AnyRow, Dataset, Row, sets_of
from .flags import Options
from .folders import Folders
from .messages import flag, listed, stop
from .names import SUBJECT, SUBJECTS, is_subject, matches, words
from .splits import MERGE_SPLITS

Ids = Mapping[Row, str]  # each image's group, if it has one
ID = "id|uid|no|nr|num|number|name|code|key|idx|file|filename|path"
SUBJECT_HEADING = rf"(.* )?({SUBJECT})( ?({ID}))?|.* (id|uid)|[psv]id"
ID_PATTERNS = (  # the ways in which an id may follow a word such as "patient"
    r"(\d+)",  # patient07
    r"[-_ ]([a-z\d]+)",  # patient_3fa9
    r"[-_ .]*(?:id|no|#)?[-_ .]*([a-z-]*\d+)",  # PatientID-A7
    r"[-_ ]\d+[-_](\d+)[-_]",  # patient_01_007_3, where 01 is a site that all images share
    r"s[-_ ](\d+)[-_ ]",  # patients_7_1
    r"([a-z]{1,2})[-_ /]",  # patientA_1
)
# Folders that collect subjects. Inside one, the id is a subfolder's name or a number in the file's
# name, as in patients/P007_s3.png.
COLLECTIONS = ("patient", "patients", "subject", "subjects", "participants", "cases", "videos")
MEMBER_PATTERNS = (r"([^/]+)/", r"[^/]+/([^/]+)/", r"\D*(\d+)[-_ /]", r"(?:.*/)?\D*(\d+)[-_ a-z]")


def assign_groups(data: Dataset, folders: Folders, options: Options) -> None:
    """Set each row's group from the flags. Stop if SRC's own split separates a group."""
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
        return _ask_about_subjects(data, columns, options.source.resolve().name)

    ids = _column(column, columns, rows, folders) if column else {row: row.name for row in rows}
    if pattern and not (ids := ids_in(pattern, ids)):
        raise ValueError(f"--group-pattern {pattern} is not found in {column or 'any path'}")
    _require_no_leak(ids, MERGE_SPLITS)
    for row, group in ids.items():
        row.group = group


def _column(name: str, columns: Mapping[str, Ids], rows: Iterable[Row], folders: Folders) -> Ids:
    """The ids for --group-column: a table's column, or else `folder`, `folder1`, `folder2`..."""
    named = [ids for heading, ids in columns.items() if fold(heading) == fold(name)]
    if named:
        return {row: group for ids in named for row, group in ids.items()}
    if not (level := re.fullmatch(r"folder([1-9]\d*)?", name)):
        raise ValueError(
            f"--group-column {name} is not a column in SRC; choose from: "
            f"{listed(['folder', *columns])}"
        )
    return {row: folders.group_of(row, int(level[1]) if level[1] else None) for row in rows}


def _ask_about_subjects(data: Dataset, columns: Mapping[str, Ids], source: str) -> None:
    """Stop if images seem to share a subject, and are or could end up in different splits."""
    paths = {row: row.name for row in data.kept()}
    patterns = subject_patterns(paths) or _collection_patterns(paths, source)
    subjects = {flag("group-pattern", each): ids_in(each, paths) for each in patterns}
    for heading, ids in columns.items():
        numbered = 2 * sum(map(is_subject, ids.values())) > len(ids)
        if (matches(SUBJECT_HEADING, heading) or numbered) and _vary_within_a_class(ids):
            subjects[flag("group-column", heading)] = ids
    broadest_first = sorted(subjects, key=lambda x: [word not in fold(x) for word in SUBJECTS])
    shared = [x for x in broadest_first if len(set(subjects[x].values())) < len(subjects[x])]
    if shared and not data.kept("val"):
        ids = subjects[shared[0]]
        row, group = next(iter(ids.items()))
        stop(
            f"SRC has no validation split, and {len(ids):,} of {len(paths):,} images appear to "
            f"have the id of a patient or other subject, such as {group!r} for {row.origin}",
            f"Pass {' or '.join(shared)} to keep each subject in one split, or --group-column none",
        )
    # A path may have two candidate ids. If the existing split respects one of them, that is taken
    # to be the real id, and the other is not reported.
    readings = [flag("group-pattern", each) for each in patterns]
    paths_are_apart = any(x in shared and not find_leak(subjects[x]) for x in readings)
    for advice in shared:
        if not (paths_are_apart and advice in readings):
            _require_no_leak(subjects[advice], f"{advice} {MERGE_SPLITS}")


def subject_patterns(paths: Mapping[AnyRow, str]) -> list[str]:
    """Regular expressions that find a subject's id in the paths, or [] if there is none.

    Only the broadest kind of subject is used. In patient7/study1/ that is the patient, because
    every patient has a study1.
    """
    used = {word for path in paths.values() for word in words(path)}
    classes = {fold(row.label) for row in paths}
    for word in (each for each in SUBJECTS if {each, f"{each}id", f"{each}s"} & used):
        after = _best([word + ending for ending in ID_PATTERNS], paths)
        before = _best([rf"(?:^|/)([a-z]?\d+)[-_ ]?{word}"], paths)
        ids = ids_in(after[0], paths) if after else {}
        is_class = not classes.isdisjoint({word, f"{word}s"})
        if is_class and len({(row.split, group) for row, group in ids.items()}) == len(ids):
            continue  # person/person_1.jpg numbers the images of a class, not people
        if before and all(re.match("[a-z]{3}", group) for group in ids.values()):
            return before  # 07_patient_slice3
        if after == [word + ID_PATTERNS[0]]:
            return after  # 2024_patient07
        if after:
            return before + after  # 07_patient_3 can be read either way
    return []


def _collection_patterns(paths: Mapping[Row, str], source: str) -> list[str]:
    """A pattern for the ids inside a folder such as patients/, which may be SRC itself."""
    starts = [f"{x}/" for x in COLLECTIONS if all(f"{x}/" in fold(y) for y in paths.values())]
    starts += ["^"] * (fold(source) in COLLECTIONS)
    return _best([start + ending for start in starts for ending in MEMBER_PATTERNS], paths)


def _best(patterns: Iterable[str], paths: Mapping[AnyRow, str]) -> list[str]:
    """The pattern that finds ids in the most paths, as a list of one. It is [] if none fits."""
    found = {pattern: ids_in(pattern, paths) for pattern in patterns}
    fitting = [pattern for pattern, ids in found.items() if _vary_within_a_class(ids)]
    return sorted(fitting, key=lambda pattern: -len(found[pattern]))[:1]


def ids_in(pattern: str, texts: Mapping[AnyRow, str]) -> Mapping[AnyRow, str]:
    """Each row's id: the pattern's first capture group, or else its whole match.

    Case and leading zeros are ignored, so 007 and 7 are the same id.
    """
    try:
        compiled = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise ValueError(
            f"--group-pattern {pattern} is not a regular expression: {error}"
        ) from None
    found = {row: compiled.search(text) for row, text in texts.items()}
    ids = {row: match[1 if compiled.groups else 0] for row, match in found.items() if match}
    return {row: re.sub(r"^0+(?=\d)", "", fold(group)) for row, group in ids.items() if group}


def _vary_within_a_class(ids: Mapping[AnyRow, str]) -> bool:
    """Whether some class has several ids within a split. If not, the ids only name classes."""
    places = {(row.label, row.split) for row in ids}
    return len({(row.label, row.split, group) for row, group in ids.items()}) > len(places)


def find_leak(ids: Mapping[AnyRow, str]) -> tuple[Row, Row] | None:
    """Two images of one group that are in different splits."""
    pairs = ((first, row) for first, *others in sets_of(ids, ids.get) for row in others)
    return next((pair for pair in pairs if pair[0].split != pair[1].split), None)


def _require_no_leak(ids: Ids, advice: str) -> None:
    if leak := find_leak(ids):
        first, second = leak
        stop(
            f"SRC's own split has {ids[first]!r} in {first.split} and in {second.split}, "
            f"as {first.origin} and {second.origin}",
            f"Pass {advice} to make a new split, or --group-column none to keep that split",
        )
