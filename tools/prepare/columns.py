"""Choose a column of a CSV or parquet file, or say which flag would."""

from __future__ import annotations

from collections.abc import Sequence

from .samples import some


def is_label_heading(heading: str) -> bool:
    return heading.casefold() in ("label", "class", "category")


def label_columns(headings: Sequence[str]) -> list[str]:
    """Those that could be the label column: the ones headed as such, or else all."""
    return list(filter(is_label_heading, headings)) or list(headings)


def named_column(wanted: str, headings: Sequence[str], flag: str, table: object) -> str:
    """The column that a flag names. Case matters only if it has to."""
    if wanted in headings:
        return wanted
    alike = [heading for heading in headings if heading.casefold() == wanted.casefold()]
    if len(alike) != 1:
        raise ValueError(f"{flag} {wanted} is not a column of {table}, which has {some(headings)}")
    return alike[0]


def only(candidates: Sequence[str], what: str, flag: str, table: object) -> str:
    if not candidates:
        raise ValueError(f"{table} has no column of {what}")
    if len(candidates) > 1:
        raise ValueError(
            f"the {what} of {table} could be in any of {some(candidates)}; choose with {flag}"
        )
    return candidates[0]
