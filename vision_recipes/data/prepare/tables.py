"""Read a table file as lines of text cells, with one library call for each format."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from chardet import detect

from .names import IMAGE_NAME, text
from .parquet import read_columns

TABLES = (".csv", ".tsv", ".xlsx", ".xlsm", ".jsonl", ".ndjson", ".parquet")
MAYBE_TABLES = (".txt", ".lst", ".list", ".tab", ".json")  # these are often not tables
# Tiny ImageNet's and Kaggle's ImageNet files: an image, its class, and then boxes.
BOX_FILES = ("val_annotations.txt", "LOC_val_solution.csv", "LOC_train_solution.csv")
# The encodings that are detected. A table has too little text to tell other code pages from
# Windows-1252, so those need --encoding.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
DELIMITERS = "\t;,|"  # the first wins a tie: a file with semicolons may have decimal commas


class Grid(NamedTuple):
    """A table as it was read, before its lines are matched to images."""

    name: str
    lines: dict[int, list[str]]  # the cells of each line that is not blank, by line number
    headings: list[str] | None = None  # None for formats such as CSV, whose header is in `lines`


def read_grids(path: Path, name: str, encoding: str | None) -> list[Grid]:
    """Read a table file. A workbook gives a grid for each sheet, and other formats give one."""
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _read_workbook(path, name)
    if suffix == ".parquet":
        columns = read_columns(path)
        return [_grid(name, enumerate(zip(*columns.values())), list(columns))]
    content = decode(path.read_bytes(), name, encoding)
    if path.name in BOX_FILES:
        pairs = (re.findall(r'[^\s,;"]+', x)[:2] for x in content.split("\n") if "ImageId" not in x)
        return [_grid(name, enumerate(pairs, 1), ["file", "label"])]
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return [_grid(name, split_lines(content, name))]
    if suffix == ".json" and not re.match(r"\{.*\}\s*\n\s*\{", content):
        records = _records(parse_json(content, name))
    else:
        lines = enumerate(content.split("\n"), 1)
        records = [parse_json(line, f"line {number} of {name}") for number, line in lines]
    flat = [flatten(record, "1") for record in records]
    headings = list(dict.fromkeys(key for record in flat for key in record))
    return [_grid(name, enumerate((map(each.get, headings) for each in flat), 1), headings)]


def decode(raw: bytes, name: str, encoding: str | None, errors: str = "strict") -> str:
    guess = encoding or detect(raw, include_encodings=ENCODINGS, max_bytes=len(raw) + 1)["encoding"]
    try:
        return raw.decode(guess or "utf-8", errors).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        kinds = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise ValueError(f"{name} is not {kinds}; name its encoding with --encoding") from None


def parse_json(content: str, name: str) -> Any:
    try:
        return json.loads(content.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None


def flatten(value: Any, heading: str) -> dict[str, str]:
    """The cells of a JSON value. An object within an object gives headings such as meta.label."""
    if not isinstance(value, dict):
        return {} if value is None else {heading: text(value)}
    cells: dict[str, str] = {}
    for key, inner in value.items():
        if isinstance(inner, dict):
            cells |= {f"{key}.{name}": text(each) for name, each in inner.items()}
        else:
            cells[str(key)] = text(inner)
    return cells


def _grid(
    name: str, lines: Iterable[tuple[int, Iterable[Any]]], headings: list[str] | None = None
) -> Grid:
    cells = ((number, list(map(text, values))) for number, values in lines)
    return Grid(name, {number: each for number, each in cells if any(each)}, headings)


def _read_workbook(path: Path, name: str) -> list[Grid]:
    import openpyxl

    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # openpyxl warns of styles that it cannot read
            pages = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            for page in pages:
                page.reset_dimensions()  # some programs record too few rows
            grids = [_grid(f"{name}:{page.title}", enumerate(page.values, 1)) for page in pages]
            return [grid for grid in grids if grid.lines] or grids
    except Exception as error:  # from the zip, XML and workbook layers alike
        raise ValueError(f"cannot read {name} as a workbook: {error}") from error


def _records(document: Any) -> list[Any]:
    """Convert a JSON document into a list of records.

    It may already be such a list, or an object that maps images to labels or labels to images.
    """
    if isinstance(document, dict) and len(document) == 1:
        (document,) = document.values()
    if not isinstance(document, dict):
        rows = document if isinstance(document, list) else []
        return [dict(enumerate(row, 1)) if isinstance(row, list) else row for row in rows]
    return [
        {"1": key, **value} if isinstance(value, dict) else {"1": key, "2": value}
        for key, values in document.items()
        for value in (values if isinstance(values, list) else [values])
    ]


def split_lines(content: str, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells.

    The delimiter is the one that occurs in the most of the first 500 lines. If none occurs in over
    half of them, cells are separated by spaces.
    """
    lines = list(io.StringIO(content, newline=""))
    start = [line for line in lines[:500] if line.strip()]
    counts = {mark: sum(mark in line for line in start) for mark in DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    if 2 * counts[delimiter] <= len(start):
        yield from enumerate(_split_at_spaces(lines), 1)
        return
    # Parse strictly, or an unclosed quote would swallow all later lines. Strict parsing rejects
    # spaces after a closing quote, so remove those first.
    lines = [re.sub(f'" +(?=[{delimiter}\r\n])', '"', line) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"cannot read line {number} of {name}: {error}; check quotes") from None


def _split_at_spaces(lines: Sequence[str]) -> list[list[str]]:
    """Split lines at spaces, allowing for spaces inside paths and labels.

    A path extends to its image suffix. If the lines then have different numbers of words, some
    labels must contain spaces, and their words are joined again.
    """
    pairs = [line.rsplit(maxsplit=1) for line in lines]
    if all(len(pair) == 2 and IMAGE_NAME.fullmatch(pair[1]) for pair in pairs[1:] if pair):
        return pairs  # the path comes last
    rows = []
    for line in lines:
        path = None if re.match(r"\d+\s+\S*/", line) else IMAGE_NAME.match(line)  # "1 a/b.jpg"
        cells = [path[0], *line[path.end() :].split()] if path else line.split()
        rows.append([cell.strip('"') for cell in cells])
    with_paths = [cells for cells in rows if cells and IMAGE_NAME.match(cells[0])]
    widths = {len(cells) for cells in with_paths or rows if cells}
    if len(widths) < 2:
        return rows
    if min(widths) < 3:
        return [[*cells[:1], " ".join(cells[1:])] for cells in rows]
    # The last word may be part of the label or a separate column. Return columns for both cases,
    # and let the user choose.
    return [[*x[:1], " ".join(x[1:]), " ".join(x[1:-1]), *x[-1:]] for x in rows]
