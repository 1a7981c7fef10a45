"""Users' text as CSV cells. It equals the function in common/accuracy.py, which imports torch."""

import re

FORMULA = re.compile(r"'*\s*[=+\-@]")  # with the apostrophes, so that escaping can be undone
NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


def spreadsheet_text(text: str) -> str:
    """A CSV cell that is valid UTF-8, and that no spreadsheet runs as a formula."""
    text = text.encode("utf-8", "backslashreplace").decode("utf-8")
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text
