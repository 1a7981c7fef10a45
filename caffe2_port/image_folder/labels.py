"""Labels for a flat validation folder, from Tiny ImageNet's or Kaggle's label file."""

from __future__ import annotations

import csv
import unicodedata
from pathlib import Path

from .decoding import SUFFIXES

LABEL_FILES = ("val_annotations.txt", "LOC_val_solution.csv")


def find_label_file(folder: Path) -> Path | None:
    places = [folder, *list(folder.resolve().parents)[:4]]  # Kaggle's file is four levels up
    candidates = (place / name for place in places for name in LABEL_FILES)
    return next((path for path in candidates if path.exists()), None)


def read_labels(path: Path, known: set[str]) -> dict[str, str]:
    """Class by `image_key`, from the first two columns. `known` holds the folded class names.

    A header labels no image, so it is harmless.
    """
    labels: dict[str, str] = {}
    for row in _rows(path):
        cells = [cell.strip() for cell in row if cell.strip()]
        if len(cells) > 1:
            name = cells[1] if fold(cells[1]) in known else cells[1].split()[0]  # boxes follow
            if labels.setdefault(image_key(cells[0]), name) != name:
                raise ValueError(f"{path} gives {cells[0]} two labels")
    return labels


def image_key(name: str) -> str:
    """An image's name without folders, suffix or case, which label files give as they please."""
    path = Path(fold(name).replace("\\", "/"))
    return path.stem if path.suffix in SUFFIXES else path.name


def fold(name: str) -> str:
    """One spelling for names that differ only in case or Unicode form."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def _rows(path: Path) -> list[list[str]]:
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", "replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    marks = [mark for mark in "\t;,|" if 2 * sum(mark in line for line in lines) > len(lines)]
    try:
        return list(csv.reader(lines, delimiter=marks[0] if marks else " ", skipinitialspace=True))
    except csv.Error as error:  # it names the limit on a cell's length
        raise ValueError(f"cannot read {path} as a table of labels: {error}") from error
