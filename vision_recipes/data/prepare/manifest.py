"""Report what happened to every image of SRC, in DEST/manifest.csv and in a printed summary.

The manifest also has a row for each listed image that is missing. `destination` and `split` are
empty for an image that was left out, and `note` says why. `label` is the class before any renaming
for the file system. The `manifest_version` column identifies the file as ours.
"""

import csv
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from vision_recipes.text import original_text, spreadsheet_text

from .dataset import Dataset, Row, sets_of
from .destination import safe_name
from .messages import say
from .names import SPLITS

HEADINGS = ["source", "destination", "split", "label", "group", "note", "manifest_version"]
VERSION, REVISED_VERSION = 1, 2  # `revise` writes version 2, which has more columns
SHOWN = 20  # examples that are printed for each kind of problem
TWO_LABELS = "identical files under two labels"


def is_unedited_manifest(lines: Sequence[Sequence[str]]) -> bool:
    """Whether the table is our manifest, with labels that still match its destination folders.

    Such a table adds nothing to the folders. One whose labels were edited must not be ignored.
    """
    if not lines or HEADINGS[-1] not in lines[0]:
        return False
    for _, destination, split, label, *_ in (line for line in lines[1:] if len(line) > 3):
        path, label = destination.split("/"), original_text(label)
        is_in_a_class = len(path) > 2 and path[0] == split
        if is_in_a_class and path[1] != label and not path[1].startswith(safe_name(label)):
            return False
    return True


def write_manifest(data: Dataset, folder: Path, further: Sequence[str] = ()) -> None:
    """Write manifest.csv. `further` names row attributes to write as additional columns."""
    version = REVISED_VERSION if further else VERSION
    doubled = {row for copies in _under_two_labels(data) for row in copies}
    # The byte order mark tells a spreadsheet that this is UTF-8.
    path = folder / "manifest.csv"
    with path.open("x", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*HEADINGS[:-1], *further, HEADINGS[-1]])
        for row in data.rows:
            place = ["", ""] if row.left_out else [row.file, row.split]
            note = row.left_out or (TWO_LABELS if row in doubled else "")
            cells = [row.origin, *place, row.label, row.group, note]
            cells += [getattr(row, name) for name in further]
            writer.writerow([*map(spreadsheet_text, cells), version])
        for name in data.missing():
            writer.writerow([spreadsheet_text(name), "", "", "", "", "missing", VERSION])


def _under_two_labels(data: Dataset) -> list[list[Row]]:
    """The sets of identical files whose labels differ."""
    copies = sets_of(data.rows, lambda row: row.digest)
    return [rows for rows in copies if len({row.label for row in rows}) > 1]


def print_summary(data: Dataset, folders: Mapping[str, str], destination: Path) -> None:
    counts = Counter((row.label, row.split) for row in data.kept())
    splits = [split for split in SPLITS if data.kept(split)]
    width = min(40, max(len("class"), *map(len, folders.values())))
    say(f"{'class':<{width}}" + "".join(f" {split:>9}" for split in splits))
    for label, folder in sorted(folders.items(), key=lambda pair: pair[1]):
        line = f"{folder:<{width}}" + "".join(f" {counts[label, x]:>9,}" for x in splits)
        say(line if folder == label else f"{line}  (the label {label[:200]!r})")

    problems = defaultdict(list)
    for row in data.rows:
        if row.left_out:
            kind, _, detail = row.left_out.partition(": ")
            problems[f"left out, {kind}"].append(f"{row.origin}: {detail}".removesuffix(": "))
    for copies in _under_two_labels(data):
        problems[TWO_LABELS].append(" = ".join(f"{row.origin} ({row.label})" for row in copies))
    for name in data.missing():
        problems["labels without an image"].append(name)
    for heading, lines in problems.items():
        say(f"{heading}: {len(lines):,}")
        shown = 1 if "no label" in heading or "passed over" in heading else SHOWN
        for line in lines[:shown]:
            say(f"  {line[:500]}")
        if len(lines) > shown:
            say(f"  and {len(lines) - shown:,} more, in {destination / 'manifest.csv'}")
    totals = ", ".join(f"{len(data.kept(split)):,} {split}" for split in splits)
    ways = Counter(row.how for row in data.kept()).most_common()
    say(f"wrote {totals} images to {destination}: " + ", ".join(f"{n:,} {x}" for x, n in ways))
