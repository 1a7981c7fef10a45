"""Parse a CSV whose rows name images: find its header and its file column."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from .columns import is_label_heading, named_column, only
from .image_index import ImageIndex
from .names import split_suffix

DELIMITERS = "\t;,|"  # the first wins a tie: a file with semicolons may have decimal commas
PROBES = 500  # about this many rows decide the delimiter and the columns


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


@dataclass
class Table:
    path: Path
    headings: list[str]  # in a file without a header, the columns' numbers, from 1
    rows: list[Row]

    def cell(self, row: Row, heading: str) -> str:
        column = self.headings.index(heading)
        return row.cells[column] if column < len(row.cells) else ""

    def probes(self, heading: str) -> list[str]:
        """Some of a column's cells, spread over the file."""
        every = max(1, len(self.rows) // PROBES)
        return [self.cell(row, heading) for row in self.rows[::every]]

    def useful_headings(self) -> list[str]:
        """Without empty columns, and without the row numbers that pandas puts first."""
        used = [each for each in self.headings if any(self.cell(row, each) for row in self.rows)]
        if len(used) > 2 and used[0] == "Unnamed: 0":
            return used[1:] if all(map(str.isdecimal, self.probes(used[0]))) else used
        return used


def names_images(path: Path, index: ImageIndex) -> bool:
    """Whether a CSV is about these images at all, judging by its start."""
    cells = (cell for row in _read_rows(path) if _width(row) > 1 for cell in row.cells)
    return any(map(index.find, islice(cells, 200_000)))


def read_table(path: Path, index: ImageIndex) -> Table:
    rows = list(_read_rows(path))
    if not any(index.find(cell) for row in rows for cell in row.cells):
        raise ValueError(
            f"no column of {path} names images in SRC, such as {index.paths[0]!r}. "
            "It needs two columns or more, between commas, semicolons or tabs"
        )
    if header := _header(rows, index):
        rows = [row for row in rows if row.line > header.line]
        headings = _distinct_headings(header.cells)
    else:
        headings = [str(column + 1) for column in range(min(len(row.cells) for row in rows))]
    for row in rows:
        if any(row.cells[len(headings) :]):
            raise ValueError(
                f"line {row.line} of {path} has more than {len(headings)} cells; "
                "put quotes around a label that holds the delimiter"
            )
    return Table(path, headings, rows)


def file_column(table: Table, index: ImageIndex, wanted: str | None) -> str:
    """The column whose values name the most images."""
    if wanted:
        return named_column(wanted, table.headings, "--file-column", table.path)
    headings = [each for each in table.useful_headings() if not is_label_heading(each)]
    found = {each: list(map(index.find, table.probes(each))) for each in headings}
    counts = {each: len({images[0] for images in found[each] if images}) for each in headings}
    # Beside 1.jpg, 2.jpg and so on, any column of numbers names some images.
    best = [each for each in headings if counts[each] >= max(1, 0.9 * max(counts.values()))]
    best = [each for each in best if split_suffix(table.probes(each)[0])[1]] or best
    if best and all(found[each] == found[best[0]] for each in best):
        return best[0]
    return only(best, "image names", "--file-column", table.path)


def _read_rows(path: Path) -> Iterator[Row]:
    """Those that are not blank. An accent has one form, however each row's author typed it."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            start = list(islice(file, PROBES))
            delimiter = max(DELIMITERS, key=lambda mark: sum(mark in text for text in start))
            file.seek(0)
            # If not strict, an unclosed quote would take all later lines into one cell.
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            for cells in reader:
                row = Row(line, tuple(normalize("NFC", cell.strip()) for cell in cells))
                if any(row.cells):
                    yield row
                line = reader.line_num + 1
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except csv.Error as error:
        raise ValueError(f"cannot read line {line} of {path}: {error}; check its quotes") from None


def _header(rows: Sequence[Row], index: ImageIndex) -> Row | None:
    """The row of headings, below any title. It comes before the first row that names an image."""
    above: list[Row] = []
    for row in rows:
        if _width(row) > 1 and any(map(is_label_heading, row.cells)):
            return row
        if any(map(index.find, row.cells)):
            break
        above.append(row)
    return max(above, key=_width, default=None)


def _distinct_headings(cells: Sequence[str]) -> list[str]:
    headings: list[str] = []
    for column, cell in enumerate(cells):
        heading = cell or f"Unnamed: {column}"  # as pandas reads it, and writes it back
        headings.append(f"{heading} ({column + 1})" if heading in headings else heading)
    return headings


def _width(row: Row) -> int:
    return sum(map(bool, row.cells))
