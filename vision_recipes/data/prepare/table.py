"""The one table that every layout is read into, and how the command speaks of it."""

import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn


@dataclass(slots=True, eq=False)
class Row:
    """One image of SRC. Reading fills in the first fields, and deciding the rest."""

    name: str  # its path in SRC or in its shard; "" if it has none
    shard: str = ""
    position: int = 0  # in the shard: a row's number, or the offset of a member's bytes
    size: int = 0  # of a member's bytes
    label: str = ""
    split: str = ""  # until it is checked, whatever SRC calls it
    group: str = ""
    left_out: str = ""  # why it does not go to DEST
    digest: str = ""  # of the original bytes
    brightest: int | None = None  # its highest level, if it is a 16-bit file
    file: str = ""  # where it has been written
    suffix: str = ""
    how: str = "copied"

    @property
    def origin(self) -> str:
        if self.shard.lower().endswith(".parquet"):
            return f"{self.shard} row {self.position}"
        return f"{self.name} in {self.shard}" if self.shard else self.name

    @property
    def base_name(self) -> str:
        """An image that came with no name is called after its content."""
        return self.name.rpartition("/")[2] or self.digest[:16]


@dataclass
class Sheet:
    """What one file, or one kind of sidecar file, says of some rows: a cell for each."""

    name: str
    rows: list[Row]
    columns: dict[str, list[str]]
    marked: Sequence[str] = ()  # the columns that the format itself marks as labels
    numbers: str = ""  # whether it takes numbers for the "names" of images, or for their "ids"
    missing: list[str] = field(default_factory=list)  # the images it names that SRC lacks


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    sheets: list[Sheet] = field(default_factory=list)
    unread: dict[str, str] = field(
        default_factory=dict
    )  # files that may hold "labels" or a "split"

    def kept(self, *splits: str) -> list[Row]:
        """The rows that are not left out; of these splits only, if any are given."""
        rows = [row for row in self.rows if not row.left_out]
        return [row for row in rows if row.split in splits] if splits else rows

    def missing(self) -> list[str]:
        return [name for sheet in self.sheets for name in sheet.missing]


def sets_of(rows: Iterable[Row], key: Callable[[Row], object]) -> list[list[Row]]:
    """The sets of two rows or more that share a key that is not empty."""
    sets = defaultdict(list)
    for row in rows:
        sets[key(row)].append(row)
    return [members for shared, members in sets.items() if shared and len(members) > 1]


def stop(cause: str, advice: str) -> NoReturn:
    raise ValueError(f"{printable(cause)}.\n{printable(advice)}")


def flag(name: str, value: object) -> str:
    """A flag as it can be pasted into a shell."""
    return f"--{name}{'=' if str(value).startswith('-') else ' '}{shlex.quote(str(value))}"


def flags(name: str, values: Iterable[object], between: str = " ") -> str:
    return some((flag(name, value) for value in values), between)


def say(message: str) -> None:
    try:
        print(printable(message), flush=True)
    except BrokenPipeError:  # as after `| head`, which must not cost the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def printable(text: str) -> str:
    """Escape what a terminal would obey, or could not encode, in a user's text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def some(names: Iterable[object], between: str = ", ") -> str:
    """A list without repeats that is short enough for a message."""
    listed = list(dict.fromkeys(str(name)[:300] for name in names))
    more = f" and {len(listed) - 8:,} more" if len(listed) > 8 else ""
    return between.join(listed[:8]) + more or "nothing"
