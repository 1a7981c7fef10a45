"""Account for every image of SRC: in DEST/manifest.csv, and in the lines that are printed last."""

import csv
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from vision_recipes.text import spreadsheet_text

from .table import Row, Table, say, sets_of
from .words import SPLITS

HEADINGS = ["source", "destination", "split", "label", "group", "note", "manifest_version"]
VERSION = 1
SHOWN = 20  # of each kind of problem
TWO_LABELS = "identical files under two labels"


def is_manifest(first_line: Sequence[str]) -> bool:
    return HEADINGS[-1] in first_line


def write_manifest(table: Table, folder: Path) -> None:
    doubled = {row for copies in _under_two_labels(table) for row in copies}
    # The byte order mark tells a spreadsheet that this is UTF-8.
    path = folder / "manifest.csv"
    with path.open("x", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(HEADINGS)
        for row in table.rows:
            place = ["", ""] if row.left_out else [row.file, row.split]
            note = row.left_out or (TWO_LABELS if row in doubled else "")
            cells = [row.origin, *place, row.label, row.group, note]
            writer.writerow([*map(spreadsheet_text, cells), VERSION])
        for name in table.missing():
            writer.writerow([spreadsheet_text(name), "", "", "", "", "missing", VERSION])


def _under_two_labels(table: Table) -> list[list[Row]]:
    copies = sets_of(table.rows, lambda row: row.digest)
    return [rows for rows in copies if len({row.label for row in rows}) > 1]


def print_summary(table: Table, folders: Mapping[str, str], destination: Path) -> None:
    counts = Counter((row.label, row.split) for row in table.kept())
    splits = [split for split in SPLITS if table.kept(split)]
    width = min(40, max(len("class"), *map(len, folders.values())))
    say(f"{'class':<{width}}" + "".join(f" {split:>9}" for split in splits))
    for label, folder in sorted(folders.items(), key=lambda pair: pair[1]):
        line = f"{folder:<{width}}" + "".join(f" {counts[label, x]:>9,}" for x in splits)
        say(line if folder == label else f"{line}  (the label {label[:200]!r})")

    problems = defaultdict(list)
    for row in table.rows:
        if row.left_out:
            kind, _, detail = row.left_out.partition(": ")
            problems[f"left out, {kind}"].append(f"{row.origin}: {detail}".removesuffix(": "))
    for copies in _under_two_labels(table):
        problems[TWO_LABELS].append(" = ".join(f"{row.origin} ({row.label})" for row in copies))
    for name in table.missing():
        problems["labels without an image"].append(name)
    for heading, lines in problems.items():
        say(f"{heading}: {len(lines):,}")
        shown = 1 if "no label" in heading or "passed over" in heading else SHOWN
        for line in lines[:shown]:
            say(f"  {line[:500]}")
        if len(lines) > shown:
            say(f"  and {len(lines) - shown:,} more, in {destination / 'manifest.csv'}")
    totals = ", ".join(f"{len(table.kept(split)):,} {split}" for split in splits)
    ways = Counter(row.how for row in table.kept()).most_common()
    say(f"wrote {totals} images to {destination}: " + ", ".join(f"{n:,} {x}" for x, n in ways))
