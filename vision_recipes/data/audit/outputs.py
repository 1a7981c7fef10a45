"""Write the findings as two tables and a page, without overwriting a file that a user edited.

The page carries a signature that shows whether it was changed. A CSV file has no place for one, so
the page also records a hash of each table.
"""

from __future__ import annotations

import csv
import hashlib
import io
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from vision_recipes.output import check_replaceable, write_signed, write_whole
from vision_recipes.text import spreadsheet_text

from .findings import Findings
from .flags import VAL_FRACTION
from .listing import Entry
from .page import draw_page

COMMAND = "vision-recipes audit"
PAGE, LABELS, DUPLICATES = "audit.html", "labels.csv", "duplicates.csv"


def write_findings(
    findings: Findings,
    unreadable: Sequence[Entry],
    output: Path,
    val_fraction: float = VAL_FRACTION,
) -> None:
    page = draw_page(findings, unreadable, revise_command(findings.root, val_fraction))
    tables = {LABELS: labels_table(findings), DUPLICATES: duplicates_table(findings)}
    check_unedited(output)  # again, for an edit that was saved while the audit ran
    # Write the page first, with the hashes of both the old and the new tables. Wherever writing is
    # interrupted, the next audit then recognises every file.
    known = {digest_line(*table) for table in [*read_tables(output).items(), *tables.items()]}
    write_signed(output / PAGE, page + b"".join(sorted(known)), COMMAND)
    for name, content in tables.items():
        write_whole(output / name, content)


def revise_command(root: Path, val_fraction: float) -> str:
    """The command that applies the decisions which the page saves, and keeps the same hold-out."""
    folders = shlex.join([str(root), f"{root}-revised"])
    hold_out = "" if val_fraction == VAL_FRACTION else f" --val-fraction {val_fraction}"
    return f"vision-recipes revise {folders} --decisions decisions.csv{hold_out}"


def check_unedited(output: Path) -> None:
    """Stop if the audit would replace a file that it did not write, or that was edited since."""
    page, unknown = b"", []
    if (output / PAGE).exists():
        try:
            check_replaceable(output / PAGE, COMMAND)
            page = (output / PAGE).read_bytes()
        except FileExistsError:
            unknown.append(PAGE)
    for name, content in read_tables(output).items():
        if digest_line(name, content) not in page:
            unknown.append(name)
    if unknown:
        raise FileExistsError(
            f"{output} contains {' and '.join(unknown)}, which may be your own work, and would be "
            "replaced.\nChoose another --output, or move or delete those files."
        )


def read_tables(output: Path) -> dict[str, bytes]:
    paths = [output / LABELS, output / DUPLICATES]
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def digest_line(name: str, content: bytes) -> bytes:
    return f"\n<!-- {name}, {hashlib.sha256(content).hexdigest()} -->".encode()


def labels_table(findings: Findings) -> bytes:
    """labels.csv, version 1: each image, the most doubtful first."""
    rows = (
        (findings.root / image.name, image.label, suggested, f"{score:.6f}")
        for image, suggested, score, _ in findings.doubts
    )
    return as_csv(("path", "label", "suggested", "score"), rows)


def duplicates_table(findings: Findings) -> bytes:
    """duplicates.csv, version 2: each pair, copies first. Version 1 had no `kind` column."""
    rows = (
        (findings.root / image.name, findings.root / other.name, f"{similarity:.4f}", kind)
        for image, other, similarity, kind in findings.copies + findings.alike
    )
    return as_csv(("path", "other", "similarity", "kind"), rows)


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows([spreadsheet_text(str(cell)) for cell in row] for row in rows)
    return text.getvalue().encode()
