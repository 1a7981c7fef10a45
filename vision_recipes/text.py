"""Users' names as text that stays text: on a terminal, in a page and in a spreadsheet."""

from __future__ import annotations

import re

from .examples import example_module

# Control characters, those that reverse the direction of text, and bytes that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# What `spreadsheet_text` does to a cell.
FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+\-@])")
SPELT_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")

spreadsheet_text = example_module("common", "accuracy").spreadsheet_text


def original_text(cell: str) -> str:
    """The name that a cell of one of our own CSV files stands for."""
    return SPELT_BYTE.sub(lambda found: chr(int(found[1], 16)), FORMULA_GUARD.sub("", cell))


def printable(name: object) -> str:
    """A name with its control characters, and any bytes that are not UTF-8, spelt out."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(name))
