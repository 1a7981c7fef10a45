"""Escape file and class names, so that they are safe in a terminal, a page and a spreadsheet."""

from __future__ import annotations

import re

from .examples import example_module

# Control characters, those that reverse the direction of text, and bytes that are not UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The two escapes of `spreadsheet_text`: an apostrophe before a formula, and a non-UTF-8 byte.
FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+\-@])")
ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")

spreadsheet_text = example_module("common", "accuracy").spreadsheet_text


def original_text(cell: str) -> str:
    """Undo `spreadsheet_text`: recover the name from a cell of one of this project's CSV files."""
    return ESCAPED_BYTE.sub(lambda found: chr(int(found[1], 16)), FORMULA_GUARD.sub("", cell))


def printable(name: object) -> str:
    """A name with its control characters, and any bytes that are not UTF-8, written as escapes."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(name))
