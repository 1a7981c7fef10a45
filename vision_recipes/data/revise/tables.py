"""Read named columns of a CSV file, also after a spreadsheet has saved it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vision_recipes.data.prepare.messages import stop
from vision_recipes.data.prepare.names import text
from vision_recipes.data.prepare.tables import decode, split_lines
from vision_recipes.images import fold
from vision_recipes.text import original_text


class Line(NamedTuple):
    place: str  # for a message, as in "line 3 of decisions.csv"
    cells: dict[str, str]  # by heading, in lower case


def read_table(
    path: Path, required: Sequence[str], advice: str, encoding: str | None = None
) -> list[Line]:
    """The lines below the header. Cells are not tidied, since spaces in a file name matter."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file at {path}")
    cause = f"{path} is not a CSV file with the columns {', '.join(required)}"
    content = path.read_bytes()
    if content.startswith((b"PK\3\4", b"{", b"<")):  # a workbook, JSON or HTML
        stop(cause, advice)
    headings: list[str] = []
    lines = []
    for number, cells in split_lines(decode(content, str(path), encoding), str(path)):
        place, folded = f"line {number} of {path}", [fold(text(cell)) for cell in cells]
        if set(required) <= set(folded):  # concatenated files repeat the header
            if twice := [name for name in required if folded.count(name) > 1]:
                stop(f"{place} has two columns called {twice[0]}", "Rename or delete one")
            headings = folded
        elif headings and any(folded[len(headings) :]):
            stop(f"{place} has more cells than the header", "Put quotes around a cell with a comma")
        elif headings and any(folded):
            filled = dict(zip(headings, map(original_text, cells)))
            lines.append(Line(place, dict.fromkeys(headings, "") | filled))
    if not headings:
        stop(cause, advice)
    return lines
