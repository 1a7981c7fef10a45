"""Account for every image of SRC: in DEST/manifest.csv, and in the lines that are printed last."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from .table import Table, say, sets_of
from .words import SPLITS

HEADINGS = ["source", "destination", "split", "label", "group", "note", "manifest_version"]
VERSION = 1
SHOWN = 20  # of each kind of problem
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*\s*[=+\-@]")  # as in common/accuracy.py
TWO_LABELS = "identical files under two labels, kept"


def is_manifest(first_line: Sequence[str]) -> bool:
    return HEADINGS[-1] in first_line


def write_manifest(table: Table, folder: Path) -> None:
    notes = {row: row.left_out for row in table.rows}
    for copies in sets_of(table.rows, lambda row: row.digest):
        if len({row.label for row in copies}) > 1:
            notes |= {row: row.left_out or TWO_LABELS for row in copies}
    # The byte order mark tells a spreadsheet that this is UTF-8.
    path = folder / "manifest.csv"
    with path.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(HEADINGS)
        for row in table.rows:
            place = ["", ""] if row.left_out else [row.file, row.split]
            cells = [row.origin, *place, row.label, row.group, notes[row]]
            writer.writerow([*map(_as_text, cells), VERSION])
        for name in table.missing():
            writer.writerow([_as_text(name), "", "", "", "", "missing", VERSION])


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if FORMULA.match(cell) else cell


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
    for copies in sets_of(table.rows, lambda row: row.digest):
        if len({row.label for row in copies}) > 1:
            line = " = ".join(f"{row.origin} ({row.label})" for row in copies)
            problems["identical files under two labels"].append(line)
    problems["labels without an image"] = table.missing()
    for heading, lines in problems.items():
        shown = 1 if "no label" in heading or "passed over" in heading else SHOWN
        for line in [f"{heading}: {len(lines):,}"] * bool(lines) + [
            f"  {x}" for x in lines[:shown]
        ]:
            say(line[:500])
        if len(lines) > shown:
            say(f"  and {len(lines) - shown:,} more, in {destination / 'manifest.csv'}")
    totals = ", ".join(f"{len(table.kept(split)):,} {split}" for split in splits)
    ways = Counter(row.how for row in table.kept()).most_common()
    say(f"wrote {totals} images to {destination}: " + ", ".join(f"{n:,} {x}" for x, n in ways))
